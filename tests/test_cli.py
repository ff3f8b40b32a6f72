import errno
import json
import re
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.datasets import load_diabetes
from support import PROGRAMS, blobs, mlp, python, run

import deel_style_lip as lip
from deel_style_lip.data import sources
from deel_style_lip.export import saved_model
from deel_style_lip.user_io import files
from deel_style_lip_cli import printing
from deel_style_lip_cli.main import main

COMMAND = Path(sys.executable).with_name("deel-style-lip")


def figures(text):
    return [float(number) for number in re.findall(r"accuracy.*: ([\d.]+)%", text)]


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
    ((x, y),) = sources.find("digits").open(["test"])[0].batches()
    for folder in ("served/1", "lipschitz-model/saved_model"):
        served = tf.saved_model.load(folder)
        right = served.serve(x / 16)["prediction"].numpy() == y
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
        ("train --data data/test.csv", 1, "data/test.csv: no such file or folder."),
        ("train --image-size 4 4", 1, "--image-size"),
        ("train --split val", 1, "train, test"),
        ("train --out /proc/run/1", 1, "Cannot write /proc/run/1"),
        ("export good.keras --out /proc/1", 1, "Cannot write /proc/1"),
        ("certify good.keras --data absent.npz --plot /proc/p.png", 1, "Cannot write /proc/p.png"),
        ("certify good.keras --data absent.npz --plot curve", 1, ".png"),
        ("export nan.keras --out served", 1, "'broken'"),
        ("info absent.keras", 1, "no such file"),
        ("info cut.keras", 1, "damaged"),
        ("info code.keras", 1, "stock layers"),
        ("export good.keras --out .", 1, "not a SavedModel"),
        ("export good.keras --out plain.keras", 1, "or a .tflite"),
        ("certify good.keras --data digits --divide-by 16", 1, "labels"),
    ],
)
def test_a_mistake_gets_one_line(arguments, status, cause, command, tfds):
    mlp().save("good.keras")
    Path("cut.keras").write_bytes(Path("good.keras").read_bytes()[:500])
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)]).save("code.keras")
    broken = keras.layers.Dense(
        2, kernel_initializer=keras.initializers.Constant(np.nan), name="broken"
    )
    keras.Sequential([keras.Input((1,)), broken]).save("nan.keras")
    assert cause in command(*arguments.split(), status=status)
    assert {path.suffix for path in Path().iterdir()} == {".keras"}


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
    Path("out.json").write_text('{"mine": 1}')
    assert "not a report's" in command(*gate, "--overwrite", status=1)
    assert "0.9@0.3" in command(*common, "--require", "90@0.3", status=1)
    assert ".html" in command(*common, "--report", "out.json", status=1)


def test_the_output_names_the_split_and_recognises_the_training_data(command, rng, monkeypatch):
    x, y = blobs(rng, 120)
    np.savez("whole.npz", x=x, y=y)
    np.savez("parts.npz", x_train=x, y_train=y, x_valid=x[:30] + 0.1, y_valid=y[:30])
    command("train", "--data", "whole.npz", "--epochs", 3)
    certify = ["certify", "lipschitz-model/model.keras", "--attacked", 0, "--overwrite", "--data"]
    monkeypatch.setattr(printing, "_SECONDS_BETWEEN_LINES", 0)

    output = command(*certify, "parts.npz", "--report", "out.html")
    assert "On 30 samples of the split 'valid'" in output and "Skipped the split(s) train" in output
    assert "Read 30 of 30" in output and "training" not in output
    assert "95% confidence" in Path("out.html").read_text(encoding="utf-8")
    median = re.search(r"median radius: (\S+)", output)[1]
    assert f"Median radius<b>{median}<" in Path("out.html").read_text(encoding="utf-8")
    for data in (["whole.npz"], ["parts.npz", "--split", "train"]):
        output = command(*certify, *data, "--report", "out.html", "--require", "0.01@0")
        page = Path("out.html").read_text(encoding="utf-8")
        assert "On 120 samples" in output and "on training data)" in output
        assert "This is the training data" in output and "This is the training data" in page
        assert "% confidence" not in page
    np.savez("other.npz", x_train=x[::-1], y_train=y[::-1])
    assert "This is the training split" in command(*certify, "other.npz")


@pytest.mark.parametrize("shape", [(6, 8, 3), (3, 6, 8)])
def test_radii_of_grey_images_are_between_the_stored_ones(shape, command, rng):
    grey = rng.integers(0, 256, (5, 6, 8), dtype="uint8")
    Path("images/1").mkdir(parents=True)
    for index, pixels in enumerate(grey):
        Image.fromarray(pixels).save(f"images/1/{index}.png")
    np.savez("grey.npz", x=grey, y=[1] * 5)
    total = keras.layers.Dense(1, kernel_initializer="ones")
    keras.Sequential([keras.Input(shape), keras.layers.Flatten(), total]).save("sum.keras")
    exact = np.median(grey.sum(axis=(1, 2))) / 255 / 48**0.5
    for data in ("images", "grey.npz"):
        output = command("certify", "sum.keras", "--data", data, "--divide-by", 255)
        assert 0.999 * exact < float(re.search(r"median radius: (\S+)", output)[1]) <= exact
        assert "Resized" not in output


def test_a_continuous_target_is_asked_about(command):
    x, y = load_diabetes(return_X_y=True)
    np.savez("diabetes.npz", x=x, y=y)
    train = ["train", "--data", "diabetes.npz", "--epochs", 1]
    assert re.search("regression.*--task classes", command(*train, status=1))
    assert "214 classes" in command(*train, "--task", "classes")


def test_task_and_float32(command, rng):
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = mlp()
    keras.config.set_dtype_policy("float32")
    model.compile(loss="mse")
    model.save("model.keras")
    x, y = blobs(rng, 30)
    np.savez("data.npz", x=x, y=y)
    certify = ["certify", "model.keras", "--data", "data.npz"]
    assert "--float32" in command(*certify, status=1)
    assert "--task classes" in command(*certify, "--float32", status=1)
    assert "float32 export" in command(*certify, "--float32", "--task", "classes")


def test_a_folder_has_one_owner(command):
    with files.owned(Path("run")):
        assert "in use" in command("train", "--out", "run", "--overwrite", status=1)
    assert not Path("run").exists()


def test_overwriting_an_export_keeps_the_users_files(command):
    mlp().save("first.keras")
    command("export", "first.keras", "--out", "run")
    model = mlp(5)
    model.save("run/model.keras")
    mine = [Path("run", name) for name in ("notes.txt", "assets.extra/warmup", "variables/mine")]
    for path in mine:
        path.write_text("mine")
    command("export", "run/model.keras", "--out", "run", "--overwrite")
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert lip.load_model("run/model.keras").output_shape == (None, 5)
    assert tf.saved_model.load("run").serve(np.ones((1, 6)))["logits"].shape == (1, 5)


def test_train_is_killed_at_each_step_and_the_same_command_finishes_it(tmp_path, rng):
    x, y = blobs(rng, 90)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    arguments = ["train", "--data", tmp_path / "data.npz", "--epochs", 2, "--out"]
    assert main([str(part) for part in (*arguments, tmp_path / "unbroken")]) == 0
    # Each run goes on from the wreck of the last, and is killed one step later.
    *killed, last = python(PROGRAMS / "killed_train.py", *arguments, tmp_path / "run").stdout.split(
        "STEP "
    )[1:]
    assert [int(part.split()[1]) for part in [*killed, last]] == [-signal.SIGKILL] * 13 + [0]
    assert "epoch" not in "".join(killed[6:])
    found, expected = (
        lip.load_model(tmp_path / name / "model.keras") for name in ("run", "unbroken")
    )
    np.testing.assert_equal(found.get_weights(), expected.get_weights())
    names = sorted(path.name for path in (tmp_path / "run").iterdir())
    assert names == ["certified.png", "model.keras", "saved_model"]
    served = tf.saved_model.load(tmp_path / "run" / "saved_model").serve(x)
    np.testing.assert_allclose(served["logits"], expected(x), atol=1e-5)


def test_a_full_disk_after_the_last_epoch_loses_no_training(command, rng, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(saved_model, "write", full)
        assert "lipschitz-model/saved_model: No space" in command("train", "--epochs", 2, status=1)
    assert "another run" in command("train", "--epochs", 2, "--seed", 1, status=1)
    assert "epoch" not in command("train", "--epochs", 2)


def test_splits_or_images_at_another_scale_are_not_scored_in_silence(command, rng):
    x, y = rng.integers(0, 240, (40, 4, 4), dtype="uint8"), np.arange(40) % 2
    np.savez("mixed.npz", x_train=x * 1.0, y_train=y, x_test=x / 255, y_test=y)
    assert "different scales" in command(
        "train", "--data", "mixed.npz", "--divide-by", 255, status=1
    )
    np.savez("bright.npz", x=x, y=y)
    np.savez("dark.npz", x=x // 64, y=y)
    command("train", "--data", "bright.npz", "--epochs", 1)
    certify = ["certify", "lipschitz-model/model.keras", "--data", "dark.npz"]
    assert "--divide-by" in command(*certify, status=1)
    assert "unlike its training inputs" in command(*certify, "--divide-by", 255)
