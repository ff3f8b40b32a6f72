"""Other backends and devices, each in a process of its own."""

import pytest
from support import PROGRAMS, ROOT, python

TESTS = str(ROOT / "tests")
ON_JAX = {"KERAS_BACKEND": "jax", "DEEL_STYLE_LIP_NATIVE": "auto", "PYTHONPATH": TESTS}


def test_jax(tmp_path):
    assert "done" in python(PROGRAMS / "on_jax.py", tmp_path / "served", **ON_JAX).stdout


@pytest.mark.parametrize("half", [0, 1])
def test_every_layer_passes_the_public_check_on_jax(half):
    assert "done" in python(PROGRAMS / "layers_on_jax.py", half, **ON_JAX).stdout


def test_random_convolutions_on_jax():
    chosen = [ROOT / "tests/layers/test_convolutional.py", "-k", "random", "--cases", 8]
    assert "16 passed" in python("-m", "pytest", "-p", "no:cacheprovider", *chosen, **ON_JAX).stdout


def test_two_replicas():
    assert "done" in python(PROGRAMS / "on_two_replicas.py", PYTHONPATH=TESTS).stdout
