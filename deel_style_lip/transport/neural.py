"""Estimates of a transport problem's value by a trained critic: proven to be lower bounds."""

import contextlib
import dataclasses
import functools
import random
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from deel_style_lip import losses
from deel_style_lip.certificates import classifier
from deel_style_lip.certificates.bounds import LipschitzBound
from deel_style_lip.certificates.certification import certify
from deel_style_lip.certificates.proof import lipschitz_bound
from deel_style_lip.data import batches
from deel_style_lip.program import lowering
from deel_style_lip.transport import critics, objective, samples
from deel_style_lip.user_io import arguments


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TransportEstimate:
    """What a critic proves about the value of a transport problem between two samples.

    Attributes:
        value: the dual objective of `critic`/`bound` on all the points, less an allowance for
            rounding. It is never above the exact value; how far below depends on the training.
        critic: the model, which takes points in their own units and is higher on the positives.
        bound: the proven Lipschitz bound of the critic.
    """

    value: float
    critic: keras.Layer
    bound: LipschitzBound

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return (
            f"<Transport estimate (from below): {self.value:.6g}, by a critic with a Lipschitz "
            f"bound of {self.bound.value:.6g}>"
        )


def estimate_wasserstein(positives: Any, negatives: Any, **options: Any) -> TransportEstimate:
    """Estimates the Wasserstein-1 distance between two samples of any size, from below.

    This is `estimate_hinge_transport` at `lam=0`, and takes its keywords.

    >>> line = keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(10.0)])
    >>> round(estimate_wasserstein([3.0, 5.0], [1.0], critic=line, steps=0).value, 4)
    3.0
    """
    return estimate_hinge_transport(positives, negatives, 0.0, **options)


def estimate_hinge_transport(
    positives: Any,
    negatives: Any,
    lam: float,
    *,
    min_margin: float = 2.0,
    critic: keras.Layer | None = None,
    steps: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 0.005,
    seed: int = 0,
) -> TransportEstimate:
    """Trains a critic on the dual of `hinge_transport`, whose value it bounds from below.

    The samples are read a batch at a time, so they may be memory-mapped.

    Args:
        positives, negatives, lam, min_margin: as for `hinge_transport`, but `lam` is finite.
        critic: a built model with one output that `lipschitz_bound` accepts. It is trained in
            place. By default it is a new GroupSort MLP, which centres and scales the data.
        steps: of Adam, on a cosine decay. With 0 the critic is scored as it is.
        batch_size: how many points of each sample a step takes.
        learning_rate: that of the first step.
        seed: of the batches and the default critic's weights. Global random states stay as they
            are.
    """
    lam = arguments.positive_number("lam", lam, zero=True)
    min_margin = arguments.positive_number("min_margin", min_margin, zero=True)
    steps = arguments.positive_integer("steps", steps, least=0)
    batch_size = arguments.positive_integer("batch_size", batch_size)
    learning_rate = arguments.positive_number("learning_rate", learning_rate)
    rng = np.random.default_rng(arguments.positive_integer("seed", seed, least=0))
    sides = samples.pair(positives, negatives)
    for name, side in zip(samples.NAMES, sides, strict=True):
        samples.check_finite(name, side, "float32")

    with _python_random_state_kept():
        if critic is None:
            units = critics.standard_units(sides, rng)
            network = critics.default_network(sides[0].shape[1:], rng)
            critic = units.around(network)
        else:
            _check_critic(critic, sides[0], steps)
            units, network = critics.Units(), critic
        if steps:
            # The network is scored after division by its constant, which the margin must allow for.
            margin = min_margin / units.scale * lipschitz_bound(network).value if lam else 0.0
            critics.train(
                network,
                sides,
                units,
                losses.HKR(alpha=2 * lam, min_margin=margin),
                steps=steps,
                batch_size=batch_size,
                learning_rate=learning_rate,
                rng=rng,
            )
        value = _proven_value(network, sides, units, lam, min_margin)
        return TransportEstimate(value, critic, lipschitz_bound(critic))


def _check_critic(critic: keras.Layer, sample: np.ndarray, steps: int) -> None:
    """Raises before the training whatever would be raised after it."""
    program = lowering.lower(critic)
    source, outputs = classifier.ends(program)
    if outputs != 1:
        raise ValueError(f"A critic has one output, but {critic.name!r} has {outputs}.")
    if classifier.logits_of(program)[1]:
        raise ValueError(f"A critic gives raw scores: take the final sigmoid off {critic.name!r}.")
    batches.sample_shape(sample.shape, source.shape)
    lipschitz_bound(critic)
    if steps and not critic.trainable_weights:
        raise ValueError(
            f"Critic {critic.name!r} has no trainable weights. Pass `steps=0` to score it as it is."
        )


def _proven_value(
    network: keras.Layer,
    sides: tuple[np.ndarray, np.ndarray],
    units: critics.Units,
    lam: float,
    min_margin: float,
) -> float:
    """A lower bound on the objective of the network over its constant, or of 0 if that is better.

    A certified radius, times the constant, is a lower bound on a positive output that allows for
    rounding. So each side's u·f is lifted above 0, certified, and lowered again. The objective
    never falls as u·f rises.
    """

    def in_units(side: np.ndarray) -> Iterator[np.ndarray]:
        size = samples.batch_size(side)
        return (units(side[start : start + size]) for start in range(0, len(side), size))

    certified = functools.partial(certify, task="classes", float32=True)
    trivial = objective.dual_value(np.zeros(1), np.zeros(1), lam, min_margin)
    first = [certified(network, in_units(side)) for side in sides]
    constant = first[0].bound.value
    headroom = max(found.radii.max() for found in first) / 8
    potentials = []
    for sign, side, plain in zip((1.0, -1.0), sides, first, strict=True):
        deepest = plain.radii[plain.predictions != (sign > 0)].max(initial=0)
        lift = float(np.float32(constant * (deepest + headroom)))  # more would add to the rounding
        lifting = keras.layers.Rescaling(sign, lift, dtype="float32")
        found = certified(critics.wrapped(network, lifting), in_units(side))
        if not (found.predictions.all() and found.radii.all()):
            warnings.warn(
                "The critic's outputs are no larger than their rounding errors, so it proves "
                "nothing. Either it is constant, or the data is far from 0 and needs centring.",
                stacklevel=3,
            )
            return trivial
        at_least = found.radii.astype(np.float64) * found.bound.value - lift
        potentials.append(sign * at_least * (units.scale / constant))
    return max(trivial, objective.dual_value(potentials[0], potentials[1], lam, min_margin))


@contextlib.contextmanager
def _python_random_state_kept() -> Iterator[None]:
    """Keras draws from `random` for each initializer that it makes, used or not."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
