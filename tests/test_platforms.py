"""Other backends and devices, each in a process of its own."""

from support import PROGRAMS, ROOT, python

TESTS = str(ROOT / "tests")


def test_jax(tmp_path):
    environment = {"KERAS_BACKEND": "jax", "DEEL_STYLE_LIP_NATIVE": "auto", "PYTHONPATH": TESTS}
    assert "done" in python(PROGRAMS / "on_jax.py", tmp_path / "served", **environment).stdout


def test_two_replicas():
    assert "done" in python(PROGRAMS / "on_two_replicas.py", PYTHONPATH=TESTS).stdout
