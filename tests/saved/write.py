"""Writes a folder of samples for `test_saved_files.py`, with every layer, loss and metric.

PYTHONPATH=tests python tests/saved/write.py tests/saved/<a new release>
"""

import inspect
import sys
from pathlib import Path

import keras
import numpy as np
from layer_examples import CASES, side_by_side

import deel_style_lip as lip
from deel_style_lip import constraints, regularizers

ARGUMENTS = {
    "alpha": 7.0,
    "epsilon": 0.2,
    "lip_const": 3.0,
    "metric": "Recall",
    "min_margin": 0.7,
    "offset": 0.9,
    "tau": 2.5,
    "temperature": 0.6,
}


def instances(module):
    """One of each public class, with arguments that are not its defaults."""
    kinds = [getattr(module, name) for name in module.__all__]
    return [
        kind(
            **{key: ARGUMENTS[key] for key in inspect.signature(kind).parameters.keys() & ARGUMENTS}
        )
        for kind in kinds
        if not inspect.isabstract(kind)
    ]


def every_loss():
    """A head for each loss, with every metric on the first; and the helpers of stock layers."""
    inputs = keras.Input((6,))
    x = keras.layers.Dense(
        4,
        kernel_initializer=lip.initializers.SpectralInitializer(k_coef_lip=0.5),
        kernel_constraint=constraints.SpectralConstraint(0.5),
        kernel_regularizer=regularizers.OrthDenseRegularizer(0.1),
        bias_constraint=constraints.WeightClipConstraint(0.01),
    )(inputs)
    x = keras.layers.Conv1D(
        2,
        2,
        kernel_constraint=constraints.AutoWeightClipConstraint(0.8),
        kernel_regularizer=regularizers.LorthRegularizer(lambda_lorth=0.2),
    )(keras.layers.Reshape((4, 1))(x))
    x = lip.layers.unconstrained.PadConv2D(
        2, 2, padding="circular", kernel_constraint=constraints.FrobeniusConstraint()
    )(keras.layers.Reshape((3, 2, 1))(x))
    x, losses = keras.layers.Flatten()(x), instances(lip.losses)
    model = keras.Model(inputs, [lip.layers.FrobeniusDense(3, name=f.name)(x) for f in losses])
    metrics = [instances(lip.metrics), *[[]] * (len(losses) - 1)]
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), losses, metrics=metrics)
    return model


folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(12, 6)).astype("float32"), np.eye(3, dtype="float32")[np.arange(12) % 3]

layers = side_by_side(CASES)
for weight in layers.weights:
    weight.assign(weight + 0.1 * rng.normal(size=weight.shape).astype("float32"))
layers.save(folder / "layers.keras")

losses = every_loss()
targets = [y] * len(losses.outputs)
losses.train_on_batch(x, targets)
losses.save(folder / "losses.keras")
scores = losses.evaluate(x, targets, verbose=0, return_dict=True)
losses.train_on_batch(x, targets)

stack = [keras.Input((6,)), keras.layers.Dense(3)]
adversarial = lip.models.AdversarialSequential(stack, epsilon=0.3, steps=2)
adversarial.compile("sgd", "mean_squared_error")
adversarial.save(folder / "adversarial.keras")

np.savez_compressed(
    folder / "expected.npz",
    x=x,
    y=y,
    features=keras.Model(layers.input, layers.layers[-2].output)(x),
    logits=layers(x),
    score_names=list(scores),
    scores=list(scores.values()),
    after_a_step=losses(x),
    adversarial_loss=adversarial.train_on_batch(x, y),
)
