"""The examples in the docs, and the headline figures."""

import os
import re
import textwrap

import pytest
from support import ROOT, python


def test_the_readme_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    python("-c", example, cwd=tmp_path)
    assert (tmp_path / "served" / "1" / "saved_model.pb").exists()


@pytest.mark.parametrize(
    "page",
    [
        "bounds",
        "convolutions",
        "deployment",
        "dro",
        "layers",
        "losses",
        "probabilities",
        "recipes",
        "recurrent",
        "report",
        "scaling",
        "tables",
        "tasks",
        "transport",
        "verify",
    ],
)
def test_the_examples_of_a_page_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / "docs" / f"{page}.md").read_text(), {"__name__": page}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert "assert " in blocks[0]
    for block in blocks:
        exec(block, names)


def test_the_layer_in_contributing_passes_its_check():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    (block,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert "check_layer(" in block
    exec(textwrap.dedent(block), {"__name__": "contributing"})


@pytest.mark.skipif("MNIST_NPZ" not in os.environ, reason="set MNIST_NPZ to an .npz of MNIST")
def test_mnist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import mnist_accuracy

    result = mnist_accuracy.run(os.environ["MNIST_NPZ"])
    assert result.clean >= 0.97
    assert result.certified >= 0.94
    assert result.flipped_inside == 0
    assert result.flipped_at_double > 1000


def test_the_ported_two_moons_tutorial(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import ported_tutorials

    assert ported_tutorials.two_moons().accuracy >= 0.99
