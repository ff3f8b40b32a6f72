"""Other backends and devices, each in a process of its own."""

import pytest
from support import ON_JAX, PROGRAMS, ROOT, python

TESTS = str(ROOT / "tests")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_jax(tmp_path):
    assert "done" in python(PROGRAMS / "on_jax.py", tmp_path / "served", **ON_JAX).stdout


@pytest.mark.parametrize("part", [0, *map(slow, range(1, 5))])
def test_every_layer_passes_the_public_check_on_jax(part):
    assert "done" in python(PROGRAMS / "layers_on_jax.py", part, **ON_JAX).stdout


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        slow("layers/test_convolutional.py", "random"),
        slow("callbacks", "not before_the_first"),
        ("dro attacks transport", "random_linear or saving or 4-1.0 or mirrored"),
    ],
)
def test_the_same_tests_pass_on_jax(files, chosen):
    paths = [ROOT / "tests" / file for file in files.split()]
    options = ["-p", "no:cacheprovider", "-k", chosen, "--cases", 4]
    assert " passed" in python("-m", "pytest", *paths, *options, **ON_JAX).stdout


def test_two_replicas():
    assert "done" in python(PROGRAMS / "on_two_replicas.py", PYTHONPATH=TESTS).stdout
