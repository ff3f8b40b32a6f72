"""The bound is never above the true minimum, whatever the network and the multipliers."""

import keras
import numpy as np
import pytest
import tiny_networks
from keras import layers, ops
from scipy import sparse
from support import functional, normal, scramble

import deel_style_lip as lip
from deel_style_lip.certificates.radii import RadiusFunction
from deel_style_lip.data.task import Settings
from deel_style_lip.program.primitives import smooth
from deel_style_lip.verification import checker, inequality, matrices
from deel_style_lip.verification.judge import Claim, Judge
from deel_style_lip.verification.problem import problem_of
from deel_style_lip.verification.search import ROUND, Search

EVERYWHERE = (-np.inf, np.inf)


def bounds_and_minima(seed, rounds=4):
    """For four regions of one network: the exact minimum, the searched bound, and shaken ones."""
    tiny = tiny_networks.Network(seed)
    rng, function = tiny.rng, RadiusFunction(tiny.model, Settings("classes"))
    norm, limits = rng.choice(["l2", "l2", "linf"]), [EVERYWHERE, (-1.0, 1.0)][rng.integers(2)]
    points = rng.uniform(-1, 1, (4, 2)).astype("float32")
    judge = Judge(function, points[0], norm, limits, split=rng.random() < 0.4)
    cases, problems = [], []
    for x, radius in zip(points, [0.05, 0.3, 0.7, 2.0], strict=True):
        z = tiny.logits(np.float64(x))
        claim = Claim(0, x, tuple(np.argsort(-z)[:2]), radius, x)
        region, anchors = judge.region(claim), judge.anchors(x)
        start = region.centre + radius * rng.normal(size=(2, 1)) / 2
        problems.append(problem_of(judge.network, region, claim.classes, anchors, start, anchors))
        cases.append((claim, region, anchors))
    search = Search(judge.network, norm, rounds * ROUND)
    states = [search.first_state()] * 4
    for _ in range(rounds):
        states, _, multipliers_of = search.round(problems, states, 4)

    def shaken(found, size):
        return keras.tree.map_structure(
            lambda v: v * np.exp(size * rng.normal(size=v.shape)), found
        )

    for index, (claim, region, anchors) in enumerate(cases):
        found = multipliers_of(index)
        tries = [
            found,
            shaken(found, 0.01),
            *(shaken(found, s)._replace(p=found.p, q=found.q) for s in (0.05, 2)),
        ]
        tries.append(found._replace(p=[p / 3 for p in found.p]))  # which is no longer convex
        bounds = [
            checker.lower_bound(judge.network, region, anchors, claim.classes, m) for m in tries
        ]
        exact = tiny.least_lead(np.float64(claim.x), claim.radius, norm, limits, claim.classes)
        # The model's own constants are float32, as the factor of a batch normalisation may be.
        yield exact + min(judge.allowance(claim), 1e-4), bounds


def test_random_tiny_networks_have_no_bound_above_their_minimum(case):
    for exact, bounds in bounds_and_minima(case):
        assert max(bounds) <= exact


def test_the_bounds_are_close_enough_for_that_to_mean_something():
    gaps = [
        exact - bounds[0] for seed in (0, 5, 6, 7) for exact, bounds in bounds_and_minima(seed, 15)
    ]
    assert np.isfinite(gaps).all()
    assert np.max(gaps[::4]) < 0.002 and np.median(gaps) < 0.1  # every fourth has the least radius


def test_the_oracle_finds_what_a_grid_misses():
    tiny = tiny_networks.Network(5)
    assert tiny.is_piecewise and tiny.maxima
    x = np.random.default_rng(0).normal(size=(50, 2))
    np.testing.assert_allclose(tiny.logits(x)[:, -1], tiny.model(x)[:, -1], atol=1e-4)
    exact = [tiny.least_lead(row, 2.0, "l2", EVERYWHERE, (0, 1)) for row in x[:10]]
    tiny.is_piecewise = False
    gains = [tiny.least_lead(row, 2.0, "l2", EVERYWHERE, (0, 1)) for row in x[:10]] - np.array(
        exact
    )
    assert gains.min() >= 0 and 0 < gains.max() < 0.1


@pytest.mark.parametrize("shape", [(5, 9), (300, 200), (200, 300)])
@pytest.mark.parametrize("wraps", [False, True])
def test_the_factorisation_decides_at_the_true_norm(shape, wraps, rng, monkeypatch):
    apart = np.abs(np.subtract.outer(*(np.arange(n) / n for n in shape)))
    matrix = rng.normal(size=shape) * (np.minimum(apart, 1 - apart if wraps else 1) < 0.1)
    p, q = (np.exp(rng.normal(size=n)) for n in shape)
    top, norm = (
        np.linalg.norm(p[:, None] ** 0.5 * matrix / q**0.5, 2) ** 2,
        np.linalg.norm(matrix, 2),
    )
    check = inequality.Inequality(sparse.csr_array(matrix), norm)
    assert check.is_exact and check.holds(p, q * top * 1.00001)
    for bad in [
        (p, q * top * 0.99999),
        (p * np.nan, q),
        (-p, q),
        (p, q * np.inf),
        (p * 1e300, q / 1e300),
    ]:
        with np.errstate(all="ignore"):
            assert not check.holds(*bad)
    monkeypatch.setattr(inequality, "MOST_PRODUCTS", 0)
    cheap, enough = (
        inequality.Inequality(sparse.csr_array(matrix), norm),
        p.max() * norm**2 / q.min(),
    )
    assert cheap.holds(p, q * enough * 1.001) and not cheap.holds(p, q * enough * 0.999)


IMAGE_LAYERS = {
    "strided groups": lambda: layers.Conv2D(4, (3, 2), (2, 1), "same", groups=2),
    "dilated": lambda: layers.Conv2D(3, 2, dilation_rate=2),
    "transposed": lambda: layers.Conv2DTranspose(2, 3, 2, "same"),
    "separable": lambda: layers.SeparableConv2D(3, 3, depth_multiplier=2),
    "circular": lambda: lip.layers.SpectralConv2D(8, 3, 2, padding="circular"),
    "mirrored": lambda: lip.layers.SpectralConv2D(2, 3, padding="reflect"),
    "grouped transposed": lambda: lip.layers.SpectralConv2DTranspose(6, 3, 2, groups=2),
    "average": lambda: layers.AveragePooling2D(3, 2, "same"),
    "maximum": lambda: layers.MaxPooling2D(3, 2, "same"),
    "channels first": lambda: layers.MaxPooling2D(2, data_format="channels_first"),
    "global maximum": layers.GlobalMaxPooling2D,
    "global average": layers.GlobalAveragePooling2D,
    "enlarged": lambda: layers.UpSampling2D(interpolation="bilinear"),
    "distributed": lambda: layers.TimeDistributed(layers.Conv1D(2, 3, activation="relu6")),
    "distributed maximum": lambda: layers.TimeDistributed(layers.MaxPooling1D()),
    "einsum": lambda: layers.EinsumDense("abcd,cde->abe", (7, 3), bias_axes="e"),
    "padded": lambda: lambda x: -ops.pad(x, [(0, 0), (1, 0), (0, 0), (0, 1)], constant_values=0.3),
    "split": lambda: lambda x: ops.subtract(*ops.split(x, 2, axis=-1)) * np.float32([1, -2]),
    "reflected": lip.layers.Householder,
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_the_matrices_compute_what_the_model_does(name, rng):
    def body(x):
        return layers.Dense(3)(
            layers.Flatten()(layers.LeakyReLU()(IMAGE_LAYERS[name]()(ops.relu(x))))
        )

    model, x = functional(body, (7, 6, 4)), normal(rng, 7, 6, 4)
    scramble(model, rng)
    for split in (False, True):
        judge = Judge(RadiusFunction(model), x, "l2", EVERYWHERE, split)
        network = judge.network
        assert any(layer.is_opaque for layer in network.layers) == (
            name in ("enlarged", "reflected")
        )
        found = network.logits(network.run(judge.column(x), judge.anchors(x))[1])
        np.testing.assert_allclose(found[:, 0], model(x[None])[0], rtol=1e-4, atol=1e-3)
        for layer in network.layers:
            assert np.linalg.norm(layer.affine.matrix.toarray(), 2) <= layer.affine.norm * (
                1 + 1e-12
            )


def test_each_smooth_unit_keeps_between_its_slopes():
    z = np.linspace(-30, 30, 60_001)
    others = [smooth.gelu(True), smooth.gelu(False), smooth.celu(2.0), smooth.soft_shrink(0.5)]
    for unit in [*smooth.FUNCTIONS.values(), *others, smooth.elu(-0.5), smooth.elu(3.0)]:
        slopes = np.diff(np.asarray(unit.apply(ops.convert_to_tensor(z)))) / np.diff(z)
        least = -unit.slope if unit.least is None else unit.least
        assert least - 1e-9 <= slopes.min() <= slopes.max() <= unit.slope + 1e-9


@pytest.mark.parametrize(
    ("module", "limit"), [(inequality, "MOST_PRODUCTS"), (matrices, "MOST_ENTRIES")]
)
def test_layers_that_are_too_large_get_a_cheaper_sound_bound(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 6)
    for seed in range(3):
        for exact, bounds in bounds_and_minima(seed):
            assert -np.inf < bounds[0] <= max(bounds) <= exact
