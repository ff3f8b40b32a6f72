import json
import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import blobs, mlp, python, run

import deel_style_lip as lip
from deel_style_lip import data
from deel_style_lip_cli.main import main

COMMAND = Path(sys.executable).with_name("deel-style-lip")


def figures(text):
    return [float(number) for number in re.findall(r"accuracy.*: ([\d.]+)%", text)]


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            returned = stop.code
        output = capfd.readouterr()
        assert returned == status, output
        assert status in (0, 3) or len(output.err.splitlines()) == 1, output
        return output.err if status in (1, 2) else output.out

    return call


def test_train_with_no_arguments_then_certify_export_and_serve(command, tmp_path):
    trained = run(COMMAND, "train", cwd=tmp_path)
    assert trained.stderr == ""
    assert "[0, 1]" in trained.stdout
    assert "epoch" in trained.stdout
    clean, certified = figures(trained.stdout)
    assert clean > 97
    assert certified > 90

    model = tmp_path / "lipschitz-model" / "model.keras"
    assert figures(command("certify", model, "--data", "digits")) == [clean, certified]
    assert "Lipschitz bound" in command("info", model)
    assert "--overwrite" in command("train", status=1)
    command("export", model, "--out", "served/1")
    for name, start in [("m.onnx", b"tf2onnx"), ("m.tflite", b"TFL3")]:
        command("export", model, "--out", name)
        assert start in Path(name).read_bytes()[:20]
    test = data.load("digits").test
    for folder in ("served/1", "lipschitz-model/saved_model"):
        served = tf.saved_model.load(folder)
        right = served.serve(test.x / 16)["prediction"].numpy().astype(str) == test.names
        assert 100 * right.mean() == pytest.approx(clean, abs=0.01)
    assert Image.open("lipschitz-model/certified.png").format == "PNG"


def test_a_folder_of_large_images_and_a_test_folder_without_one_class(command, rng):
    for name, shade in [("dark", 40), ("grey", 120), ("light", 200)]:
        Path("all", name).mkdir(parents=True)
        for index in range(8):
            pixels = rng.integers(shade - 20, shade + 20, (70, 80, 3), dtype="uint8")
            Image.fromarray(pixels).save(f"all/{name}/{index}.png")
    assert figures(command("train", "--data", "all", "--epsilon", 1, "--epochs", 40)) == [100, 100]
    Path("some/light").mkdir(parents=True)
    Image.new("L", (30, 30), 200).save("some/light/small.png")
    output = command("certify", "lipschitz-model/model.keras", "--data", "some", "--plot", "p.svg")
    assert figures(output) == [100, 100]
    assert Path("p.svg").exists()


def test_radii_are_in_the_units_of_the_data(command, rng):
    x, y = blobs(rng, classes=2)
    medians = []
    for scale in (1, 1000):
        np.savez("rows.npz", x=scale * x, y=np.array(["no", "yes"])[y])
        output = command(
            "train", "--data", "rows.npz", "--epsilon", scale / 2, "--epochs", 30, "--overwrite"
        )
        medians.append(float(re.search(r"median radius: (\S+)", output)[1]) / scale)
    assert medians[1] == pytest.approx(medians[0], rel=0.02)
    assert medians[0] > 1


def test_someone_elses_model(command, rng):
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    model.save("theirs.keras")
    x, y = rng.integers(0, 256, (50, 4, 4), dtype="uint8"), np.arange(50) % 2
    np.savez("data.npz", x=x, y=np.array(["zebra", "ant"])[y])
    certify = ["certify", "theirs.keras", "--data", "data.npz", "--epsilon", 0.1]
    assert "--divide-by" in command(*certify, status=1)
    assert "--classes" in command(*certify, "--divide-by", 255, status=1)
    output = command(*certify, "--divide-by", 255, "--classes", "zebra", "ant")
    expected = lip.certify(model, x / 255, y)
    assert figures(output) == pytest.approx(
        [100 * expected.certified_accuracy(e) for e in (0, 0.1)]
    )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "command"),
        ("train --epsilon -1", 2, "above 0"),
        ("train --epsilon nan", 2, "above 0"),
        ("train --data absent.npz", 1, "absent.npz: no such file"),
        ("train --data no_such_name", 1, "TensorFlow Datasets"),
        ("train --data .", 1, "no images"),
        ("train --out good.keras", 1, "good.keras"),
        ("info absent.keras", 1, "no such file"),
        ("info cut.keras", 1, "damaged"),
        ("info code.keras", 1, "cannot load"),
        ("export good.keras --out .", 1, "not a SavedModel"),
        ("export good.keras --out plain.keras", 1, "or a .tflite"),
        ("certify good.keras --data digits --divide-by 16", 1, "labels"),
    ],
)
def test_a_mistake_gets_one_line(arguments, status, cause, command, tfds):
    mlp().save("good.keras")
    Path("cut.keras").write_bytes(Path("good.keras").read_bytes()[:500])
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)]).save("code.keras")
    assert cause in command(*arguments.split(), status=status)


def test_a_mistake_is_one_line_in_a_real_process(tmp_path):
    result = run(COMMAND, "info", "absent.keras", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr.count("\n"), result.stdout) == (1, 1, "")


def test_help_does_not_load_tensorflow():
    result = python("-X", "importtime", COMMAND, "train", "--help")
    assert "--epsilon" in result.stdout
    assert not re.search(r"\b(tensorflow|keras|numpy)\b", result.stderr)


def test_a_report_and_a_gate(command, rng):
    x, y = blobs(rng, 60)
    model = mlp()
    model.save("model.keras")
    np.savez("data.npz", x=x, y=np.array(["ant", "bee", "cat"])[y])
    common = ["certify", "model.keras", "--data", "data.npz", "--classes", "ant", "bee", "cat"]
    share = lip.certify(model, x, y, norm="linf").certified_accuracy(0.01)
    assert 0 < share < 1

    assert "Met" in command(*common, "--norm", "linf", "--require", f"{share}@0.01")
    gate = [*common, "--norm", "linf", "--require", f"{share + 1e-9}@0.01", "--report", "out.html"]
    assert "NOT MET" in command(*gate, "--attacked", 0, status=3)
    data = json.loads(Path("out.json").read_text())
    assert [item["measured"] for item in data["requirements"]] == [share]
    assert "bee" in Path("out.html").read_text(encoding="utf-8")

    Path("out.html").unlink()
    assert "out.json already exists" in command(*gate, status=1)
    assert "0.9@0.3" in command(*common, "--require", "90@0.3", status=1)
    assert ".html" in command(*common, "--report", "out.json", status=1)
