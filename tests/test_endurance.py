import json

from support import ROOT, python


def test_long_runs_neither_leak_nor_drift():
    lines = python(ROOT / "benchmarks" / "endurance.py").stdout.splitlines()
    training, certifying = map(json.loads, lines)
    assert training["steps"] == 10_000
    assert training["memory_after_a_fifth"] < 16  # 2 kB a step
    assert training["drift_of_free_weights"] < 1e-4
    assert training["largest_norm"] <= 1 + 1e-5
    assert certifying["memory"] < 100  # the inputs take 2,200 MB, and the results 8
