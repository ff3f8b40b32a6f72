"""Other backends and devices, each in a process of its own."""

import pytest
from support import ON_JAX, PROGRAMS, ROOT, python

TESTS = str(ROOT / "tests")


def test_jax(tmp_path):
    assert "done" in python(PROGRAMS / "on_jax.py", tmp_path / "served", **ON_JAX).stdout


@pytest.mark.parametrize("half", [0, 1])
def test_every_layer_passes_the_public_check_on_jax(half):
    assert "done" in python(PROGRAMS / "layers_on_jax.py", half, **ON_JAX).stdout


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("layers/test_convolutional.py", "random"),
        ("test_callbacks.py", "not before_the_first"),
        ("dro test_attacks.py test_transport.py", "random_linear or saving or 4-1.0 or mirrored"),
    ],
)
def test_the_same_tests_pass_on_jax(files, chosen):
    paths = [ROOT / "tests" / file for file in files.split()]
    options = ["-p", "no:cacheprovider", "-k", chosen, "--cases", 4]
    assert " passed" in python("-m", "pytest", *paths, *options, **ON_JAX).stdout


def test_two_replicas():
    assert "done" in python(PROGRAMS / "on_two_replicas.py", PYTHONPATH=TESTS).stdout
