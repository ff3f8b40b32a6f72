"""The contract on Keras's JAX backend, for one fifth of the examples."""

import sys

import keras
from layer_examples import CASES, example

import deel_style_lip as lip

assert keras.backend.backend() == "jax"
keras.utils.set_random_seed(0)
for name, index in CASES[int(sys.argv[1]) :: 5]:
    print(name, index, flush=True)
    layer, shape, constant = example(name, index)
    lip.testing.check_layer(layer, shape, constant=constant)
print("done")
