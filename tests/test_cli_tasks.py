"""The command on tables, and on the tasks other than classes."""

import csv
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tables
from support import normal

import deel_style_lip as lip


def test_a_table_from_training_to_rows_and_a_report(command):
    tables.for_target("fault").to_csv("plant.csv", index=False)
    out = command(
        *[
            "train",
            "--data",
            "plant.csv",
            "--target",
            "fault",
            "--tolerance",
            "heat=0.5",
            "--epochs",
            "25",
            "--out",
            "run",
        ]
    )
    assert "Left out the column 'pump'" in out and "heat ±0.5, pressure ±" in out
    assert "training data" in command("certify", "run/model.keras", "--data", "plant.csv")

    frame = tables.for_target("fault", count=40, seed=1).iloc[:, ::-1]
    frame.loc[:2, "pump"] = ["=cmd()", "a;@b", "-5"]
    frame.loc[3, "fault"] = None
    frame.to_csv("new.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    certify = ["certify", "run/model.keras", "--data", "new.csv"]
    out = command(
        *certify,
        "--out",
        "rows.csv",
        "--report",
        "r.html",
        "--attacked",
        2,
        "--require",
        "leak=0.5@1",
    )
    assert "Met: 50% certified at radius 1 for leak" in out and "in no accuracy: 1" in out
    rows, expected = pd.read_csv("rows.csv"), lip.certify(lip.load_model("run/model.keras"), frame)
    assert list(rows) == ["row", "pump", "label", "prediction", "radius", "probability"]
    np.testing.assert_allclose(rows.radius, expected.radii, rtol=1e-5)
    assert list(rows.prediction) == [expected.names[i] for i in expected.predictions]
    assert list(rows.pump[:3]) == ["'=cmd()", "a;@b", "-5"]
    with Path("rows.csv").open() as file:  # as a spreadsheet that splits at semicolons sees it
        assert '"a;@b"' in file.read()
    assert sum(row[2] for row in json.loads(Path("r.json").read_text())["confusion"]) == 39

    assert "is the data itself" in command(*certify, "--out", "new.csv", "--overwrite", status=1)
    assert "no class or output 'lek'" in command(*certify, "--require", "lek=0.5@1", status=1)
    frame.drop(columns="fault").to_csv("new.csv", index=False)
    assert "predictions that hold at radius 1" in command(*certify, "--norm", "linf")
    frame.drop(columns="heat").to_csv("new.csv", index=False)
    assert "no column named 'heat'" in command(*certify, status=1)
    frame.assign(heat=None, line=frame.line.str.upper()).to_csv("new.csv", index=False)
    assert "filled in as in training: 40 of 'heat'." in command(*certify)
    Path("new.csv").write_text("pump,heat,pressure,line\n(name),,,\n")
    assert "Line 2 has no value" in command(*certify, status=1)
    frame.replace("north", "east").to_csv("new.csv", index=False)
    assert "category 'east' in line" in command(*certify, status=1)
    assert "radius and probabilities" in command("export", "run/model.keras", "--out", "m.onnx")
    assert "['leak', 'none']" in command("info", "run/model.keras")


def test_a_regression_from_a_table(command):
    tables.for_target("wear").to_csv("plant.csv", index=False)
    assert "--target" in command("train", "--data", "plant.csv", status=1)
    out = command(
        *["train", "--data", "plant.csv", "--target", "wear", "--epochs", "15", "--out", "run"]
    )
    assert "certified error at radius 1" in out
    certify = ["certify", "run/model.keras", "--data", "plant.csv"]
    assert "NOT MET" in command(*certify, "--require", "error=0.1@1", "--out", "rows.csv", status=3)
    rows = pd.read_csv("rows.csv")
    assert ((rows.lower < rows.prediction) & (rows.prediction < rows.upper)).all()
    assert "error=2.5@1" in command(*certify, "--require", "0.9@1", status=1)
    assert "lower and upper" in command("export", "run/model.keras", "--out", "served")


@pytest.mark.parametrize("task", ["labels", "pixels", "regression"])
def test_arrays_of_each_task(task, command, rng):
    x = normal(rng, 60, 8, 8)
    y = {"labels": x[:, 0, :3] > 0, "pixels": np.uint8(x > 0), "regression": x[:, 0, 0] + 7}[task]
    np.savez("data.npz", x=x, y=y)
    assert "--task" in command("train", "--data", "data.npz", status=1) or task == "labels"
    command("train", "--data", "data.npz", "--task", task, "--epochs", 1, "--out", "run")
    certify = ["certify", "run/model.keras", "--data", "data.npz", "--out", "rows.csv"]
    out = command(*certify, "--report", "r.html", "--attacked", 0, "--plot", "p.png")
    assert {"labels": "label accuracy", "pixels": "pixel accuracy", "regression": "error"}[
        task
    ] in out
    assert len(pd.read_csv("rows.csv")) == 60


def test_a_model_of_ones_own_takes_the_columns_in_order(command):
    dense = keras.layers.Dense(2, kernel_initializer="identity")
    keras.Sequential([keras.Input((2,)), dense]).save("model.keras")
    Path("rows.csv").write_text("a,y,b\n3,0,1\n0,1,4\n")
    certify = ["certify", "model.keras", "--data", "rows.csv", "--out", "out.csv"]
    assert "must hold just those" in command(*certify, status=1)
    command(*certify, "--target", "y", "--tolerance", "b=0", "a=2")
    with Path("out.csv").open() as file:
        assert [float(row["radius"]) for row in csv.DictReader(file)] == pytest.approx(
            [1, 2], rel=1e-4
        )
