import base64
import html.parser
import io
import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from scipy import stats
from support import ROOT, blobs, functional, mlp

import deel_style_lip as lip
from deel_style_lip.report import pictures

NAMES = ["<script>alert(1)</script>", '"><img src=x> $\\frac{$ {{ 7*7 }}', "é & ü"]
LAYER = "<b onclick=x>$^$"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def audited():
    keras.utils.set_random_seed(0)
    x, y = blobs(np.random.default_rng(0), 90, (6, 6, 1))
    head = lip.layers.FrobeniusDense(3, activation="softmax", name=LAYER)
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(name="a b"), head])
    options = {"classes": NAMES, "notes": {NAMES[0]: NAMES[1]}, "attacked": 30, "kappa": 2.0}
    batches = ((x[i : i + 20], y[i : i + 20]) for i in range(0, 90, 20))  # can be read only once
    report = lip.audit(model, batches, epsilons=[0.5], require="1%@0.1", batch_size=25, **options)
    return model, x, y, report


def test_the_figures_are_those_of_the_library(audited):
    model, x, y, report = audited
    data, certificate = report.data, lip.certify(model, x, y)
    assert data["table"]["epsilon"] == [0.1, 0.5]
    for row, epsilon in enumerate([0.1, 0.5]):
        found = {key: values[row] for key, values in data["table"]["certified"].items()}
        hits = round(90 * certificate.certified_accuracy(epsilon))
        low, high = stats.binomtest(hits, 90).proportion_ci(0.95)
        assert found == pytest.approx({"value": hits / 90, "low": low, "high": high})
        by_class = [
            np.sum(certificate.right & (certificate.radii > epsilon) & (y == c)) for c in range(3)
        ]
        assert [entry["certified"][row] for entry in data["classes"]] == by_class
    assert report.passed

    curve, shift = data["curve"], data["shift"]
    gaps = np.subtract(curve["attacked"]["value"], curve["certified_of_attacked"]["value"])
    assert 0 <= gaps.min() <= gaps.max() < 0.04  # a linear model's certificate is tight
    assert data["attacks"]["samples"] == 30
    for key, function in [("risk", lip.dro.robust_risk), ("error", lip.dro.robust_error)]:
        expected = function(model, x, y, shift["rho"], 2.0).value
        np.testing.assert_allclose(shift[key], expected, rtol=1e-5)


def test_the_least_robust_inputs_are_pictured(audited):
    model, x, y, report = audited
    certificate, shown = lip.certify(model, x, y), report.data["least_robust"]
    ranked = np.argsort(np.where(certificate.right, certificate.radii, np.inf))
    assert [item["index"] for item in shown] == ranked[: min(12, certificate.right.sum())].tolist()
    assert all(item["radius"] <= item["attack"] for item in shown)
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(shown[0]["png"]))))
    expected = 255 * (x[ranked[0], ..., 0] - x.min()) / (x.max() - x.min())
    np.testing.assert_allclose(image, expected, atol=0.51)


def test_names_stay_text_and_the_page_needs_nothing_else(audited):
    page = Page(audited[-1].html())
    assert all(name in page.text for name in [*NAMES, LAYER])
    assert not {"script", "link", "iframe", "a"} & {tag for tag, _ in page.tags}
    for _, attributes in page.tags:
        assert attributes.get("src", "data:").startswith("data:")
        assert not any(name.startswith("on") for name in attributes)


def test_saving(audited, tmp_path, monkeypatch):
    report, path = audited[-1], tmp_path / "out.html"
    report.save(path)
    assert lip.Report.load(tmp_path / "out.json").html() == path.read_text(encoding="utf-8")
    with pytest.raises(FileExistsError, match="overwrite"):
        report.save(path)

    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    broken = lip.Report({**report.data, "notes": {}, "unwritable": math.nan})
    with pytest.raises(ValueError, match="JSON"):
        broken.save(path, overwrite=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before

    (tmp_path / "newer.json").write_text(json.dumps({"format": 3}))
    for name, message in [("out.html", "not the JSON"), ("newer.json", "newer")]:
        with pytest.raises(ValueError, match=message):
            lip.Report.load(tmp_path / name)


@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "saved").glob("*/report.json")))
def test_the_reports_of_earlier_releases_open(path):
    report = lip.Report.load(path)
    assert report.data == json.loads(Path(path).read_text())
    assert report.data["model"]["weights_sha256"] in Page(report.html()).text


def test_the_hashes_follow_the_weights_and_the_data_alone(rng):
    model, (x, y) = mlp(), blobs(rng, 30)

    def hashes(labels, **options):
        data = lip.audit(model, x, labels, attacked=0, **options).data
        return data["model"]["weights_sha256"], data["data"]["sha256"]

    first = hashes(y)
    assert hashes(np.eye(3)[y], batch_size=7) == first
    model.layers[-1].bias.assign([0, 0, 1e-30])
    assert not set(hashes(y[::-1])) & set(first)


def test_a_model_that_is_never_right_and_a_class_with_no_input():
    model = functional(layers.Dense(1, kernel_initializer="zeros"))
    report = lip.audit(model, np.ones((3, 4)), [1, 1, 1], attacked=0, norm="linf", require="0.1@0")
    assert not report.passed
    assert [entry["samples"] for entry in report.data["classes"]] == [0, 3]
    assert "Not met" in Page(report.html()).text


@pytest.mark.parametrize(
    ("shape", "size"),
    [((3, 8, 9), (9, 8)), ((400, 200, 3), (64, 128)), ((6, 8, 9, 2), (9, 8)), ((900, 2), None)],
)
def test_any_input_has_a_small_picture(rng, shape, size):
    drawn = pictures.picture(rng.random(shape), (0, 1))
    if size:
        assert Image.open(io.BytesIO(base64.b64decode(drawn["png"]))).size == size
    else:
        assert 100 < len(drawn["values"]) <= 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"require": text}, "0.9@0.3") for text in ("0.9", "90@1", "nan@1", "0.9@-1", "a@b")),
        ({"classes": ["one"]}, "3 classes"),
        ({"loss": "mae"}, "classifier"),
        ({"confidence": 95}, "`confidence`"),
        ({"y": None}, "needs labels"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lip.audit(functional(layers.Dense(3)), **{"x": np.ones((1, 4)), "y": [0], **options})
