"""`check_layer` passes a sound layer of a user's, and names what is wrong with the others."""

import keras
import numpy as np
import pytest
from keras import ops

import deel_style_lip as lip


class Scale(lip.LipschitzLayer):
    def build(self, input_shape):
        self.factors = self.add_weight(input_shape[-1:], "ones")

    def forward(self, inputs):
        return inputs * ops.tanh(self.factors)

    def gain(self, input_shape):
        return lip.Gain(float(np.abs(ops.tanh(self.factors)).max()), roundings=1)

    def frozen(self):
        factors = np.array(ops.tanh(self.factors))
        return lambda inputs: inputs * factors


class Stale(Scale):
    def frozen(self):
        return lambda inputs: inputs * 0.76


class Hopeful(Scale):
    def gain(self, input_shape):
        return lip.Gain(0.77)


class Forgetful(Scale):
    def __init__(self, size=1, **kwargs):
        super().__init__(**kwargs)
        self.size = size

    def get_config(self):
        return {**super().get_config(), "size": self.size + 1}


def with_rule(function):
    kind = type("Custom", (keras.Layer,), {"call": lambda self, x: function(x)})
    lip.register_rule(kind, 1.0)
    return kind()


def test_a_sound_layer_passes_and_is_left_as_it_was():
    layer = Scale()
    layer.build((None, 3))
    lip.testing.check_layer(layer, (3,), constant=1)
    np.testing.assert_array_equal(layer.factors, 1)
    lip.testing.check_layer(with_rule(ops.sin), (2, 3))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Hopeful, {}, "trained weights, the layer stretches"),
        (Stale, {}, "`vanilla_export` differs"),
        (Forgetful, {}, "config"),
        (Scale, {"constant": 0.5}, "above 0.5"),
        (lambda: with_rule(lambda x: 1.001 * x), {}, "stretches by 1.001"),
        (lambda: with_rule(lambda x: x - ops.mean(x, 0)), {}, "rest of its batch"),
        (lambda: with_rule(lambda x: ops.sqrt(x * x)), {}, "gradient is not finite"),
        (lambda: with_rule(lambda x: 9 * ops.sign(x) + 0 * x), {}, "stretches"),
    ],
)
def test_a_fault_is_named(make, options, message):
    with pytest.raises(AssertionError, match=message):
        lip.testing.check_layer(make(), (3,), **options)


def test_bad_arguments():
    with pytest.raises(lip.UnboundedError, match="register_rule"):
        lip.testing.check_layer(keras.layers.LayerNormalization(), (3,))
    with pytest.raises(ValueError, match="smaller `input_shape`"):
        lip.testing.check_layer(keras.layers.ReLU(), (64, 64))
    with pytest.raises(TypeError, match="instance"):
        lip.testing.check_layer(Scale, (3,))
