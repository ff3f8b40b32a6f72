import json

import pytest
from support import ROOT, python


def test_long_runs_neither_leak_nor_drift():
    lines = python(ROOT / "benchmarks" / "endurance.py").stdout.splitlines()
    training, certifying = map(json.loads, lines)
    assert training["steps"] == 10_000
    assert training["memory_after_a_fifth"] < 16  # 2 kB a step
    assert training["drift_of_free_weights"] < 1e-4
    assert training["largest_norm"] <= 1 + 1e-5
    assert certifying["memory"] < 100  # the inputs take 2,200 MB, and the results 8


@pytest.mark.slow
def test_the_command_holds_no_float_copy_of_its_images():
    options = ["--command", "grey", "--times", 1, 10]
    lines = python(ROOT / "benchmarks" / "endurance.py", *options).stdout.splitlines()
    few, many = map(json.loads, lines)
    assert many["grey"] == 7000  # which take 1,400 MB as float32
    for name in ("train", "certify"):
        assert few[name]["status"] == many[name]["status"] == 0
        assert many[name]["memory"] - few[name]["memory"] < 600
