"""Keeping TF32 out, as far as a CPU can show it."""

import threading
from concurrent import futures

import pytest
import tensorflow as tf
from support import ON_JAX, python

from deel_style_lip import backend
from deel_style_lip.linalg import orthonormal

is_on = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.mark.parametrize("setting", [True, False])
def test_one_thread_does_not_turn_tf32_back_on_for_another(setting, request):
    switch, before = tf.config.experimental.enable_tensor_float_32_execution, is_on()
    request.addfinalizer(lambda: switch(before))
    switch(setting)
    entered, first_has_left = threading.Event(), threading.Event()

    def second():
        with backend.full_precision():
            entered.set()
            first_has_left.wait(60)
            return is_on()

    with futures.ThreadPoolExecutor(1) as pool:
        with backend.full_precision():
            seen = pool.submit(second)
            entered.wait(60)
        first_has_left.set()
        assert not seen.result()
    assert is_on() == setting


def test_a_constraint_that_is_traced_while_tf32_is_held_off_keeps_its_own_precision(monkeypatch):
    tf.zeros(())  # TensorFlow finds its devices before one is made up
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    with backend.full_precision():
        traced = tf.function(orthonormal._completed).get_concrete_function(tf.TensorSpec((4, 3)))
    products = [op for op in traced.graph.get_operations() if op.type in ("MatMul", "Qr")]
    assert {op.type for op in products} == {"MatMul", "Qr"}
    assert {op.outputs[0].dtype for op in products} == {tf.float64}


def test_every_product_that_jax_serves_asks_for_the_highest_precision():
    program = """
import jax, numpy as np
from support import cnn
from deel_style_lip.data.task import Settings
from deel_style_lip.export.served import ServedFunction
function = ServedFunction(cnn(), None, Settings())
print(jax.jit(function).lower(np.zeros((2, 8, 8, 2), "float32")).as_text())
"""
    lines = python("-c", program, **ON_JAX).stdout.splitlines()
    for op in ("stablehlo.dot_general", "stablehlo.convolution"):
        products = [line for line in lines if op in line]
        assert products
        assert all(line.count("HIGHEST") == 2 for line in products)
