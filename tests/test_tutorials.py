"""Each tutorial, read as a notebook and run at a reduced size."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image
from programs.tutorial import run_cells
from support import PROGRAMS, ROOT, python

import deel_style_lip as lip

FOLDER = ROOT / "tutorials"


@pytest.fixture
def tutorial(request, tmp_path, monkeypatch):
    """Runs the one that the test is named for. It must draw the pictures that are committed."""
    monkeypatch.chdir(tmp_path)
    path = FOLDER / f"{request.function.__name__.removeprefix('test_')}.py"
    yield lambda **sizes: run_cells(path, **sizes)
    plt.close("all")
    pictures = re.findall(r'savefig\("(.+?)"\)', path.read_text())
    assert pictures
    for name in pictures:
        assert Image.open(name).size == Image.open(FOLDER / "pictures" / name).size


def test_all_are_tested_and_listed():
    for path in FOLDER.glob("*.py"):
        assert f"test_{path.stem}" in globals()
        assert f"({path.name})" in (FOLDER / "README.md").read_text()


def test_first_certificate(tutorial, capsys):
    found = tutorial(EPOCHS=8)
    assert "Predictions changed inside their radius: 0\n" in capsys.readouterr().out
    assert found.certificate.certified_accuracy(0.25) > 0.7


def test_two_moons(tutorial):
    found = tutorial(EPOCHS=15)
    assert found.certificate.accuracy > 0.98
    sides = found.scores.ravel() > 0
    for i in range(100):
        distances = np.linalg.norm(found.grid.reshape(-1, 2) - found.x_test[i], axis=1)
        inside = distances < found.certificate.radii[i]
        assert (sides[inside] == found.certificate.predictions[i]).all()


def test_mnist_served(tutorial, tfds, tmp_path):
    with tfds.testing.mock_data(num_examples=64, data_dir=tmp_path):
        found = tutorial(EPOCHS=1)
    expected = lip.certify(found.model, found.images.numpy())
    np.testing.assert_allclose(found.answer["radius"], expected.radii, atol=1e-5)


def test_wasserstein(tutorial):
    found = tutorial(STEPS=100)
    assert 0.7 * found.exact.value < found.estimate.value <= found.exact.value
    assert found.moved.reached.mean() > 0.9


def test_auditing(tutorial):
    found = tutorial(EPOCHS=15, ATTACKED=4)
    assert lip.Report.load("audit.json").data == found.report.data
    assert found.verified.verified_accuracy > found.verified.certificate.certified_accuracy(0.25)
    assert found.errors["RobustModel"][10] < found.errors["Plain"][10]


def test_regression(tutorial):
    found = tutorial(EPOCHS=200)
    assert found.bound <= 2 * (1 + 1e-5)
    assert np.abs(np.diff(found.curve, axis=0) / np.diff(found.grid, axis=0)).max() < 2.001
    assert found.error < 0.4


def test_wgan(tutorial):
    found = tutorial(STEPS=200)
    assert found.after < found.before / 2
    assert lip.lipschitz_bound(found.critic).value <= 1 + 1e-5


def test_several_devices(tutorial):
    """In a process of its own, since devices are fixed at TensorFlow's start."""
    output = python(PROGRAMS / "tutorial.py", FOLDER / "several_devices.py", "EPOCHS=2").stdout
    assert float(re.search(r"differ by at most (\S+)", output)[1]) < 1e-4


def test_table(tutorial):
    found = tutorial(EPOCHS=20)
    assert found.report.passed
    assert found.verified.at(1).verified_accuracy >= found.certificate.certified_accuracy(1) > 0.85


def test_segmentation(tutorial):
    found = tutorial(EPOCHS=2)
    assert (
        found.certificate.certified_accuracy(1)
        > found.certificate.certified_accuracy(1, shared=False) + 0.2
    )


def test_forecasting(tutorial):
    found = tutorial(EPOCHS=6)
    moved = found.model.predict(found.x[found.future] + 0.1, verbose=0)
    assert ((found.lower <= moved) & (moved <= found.upper)).all() and found.certificate.r2 > 0.7
