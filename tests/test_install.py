"""A wheel built from the source distribution, with a compiler and without; and what it imports."""

import shutil
import tarfile

import pytest
from support import ROOT, python

JOB = """
import deel_style_lip as lip
from deel_style_lip_cli.main import main
for command in (
    "train --epochs 10 --out run",
    "certify run/model.keras --data digits --require 0.8@0.2 --report run/audit.html --attacked 0",
):
    assert main(command.split()) == 0
print(lip.__file__, lip.native_status().active)
"""


@pytest.mark.parametrize("compiler", [True, False])
def test_the_wheel_runs_the_main_job_outside_the_checkout(compiler, request, tmp_path):
    if compiler:
        request.getfixturevalue("native_op")
    ignored = shutil.ignore_patterns(".*", "build", "demo", "site", "*.so", "*.egg-info")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    environment = {} if compiler else {"CC": "/absent/cc", "CXX": "/absent/c++"}
    environment["CUDACXX"] = "/absent/nvcc"  # `make cuda` builds with it
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, **environment)
    (archive,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as members:
        shipped = {name.split("/")[-1] for name in members.getnames() if "/kernels/" in name}
    assert shipped == {file.name for file in (ROOT / "kernels").iterdir()}
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel)
    assert (site / "deel_style_lip" / "py.typed").exists()

    result = python("-c", JOB, cwd=tmp_path, PYTHONPATH=str(site), DEEL_STYLE_LIP_NATIVE="auto")
    location, active = result.stdout.splitlines()[-1].split()
    assert location.startswith(str(site))
    assert active == str(compiler)
    assert (tmp_path / "run" / "saved_model" / "saved_model.pb").exists()
    assert result.stderr.count("runs without its native op") == (not compiler)


def test_the_import_loads_no_package_that_a_part_alone_needs():
    program = """
import sys, keras, tensorflow
before = set(sys.modules)
import deel_style_lip
print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""
    loaded = set(python("-c", program).stdout.split())
    assert "deel_style_lip" in loaded
    extras = {"jax", "ai_edge_litert", "tf2onnx", "onnxruntime"}
    heavy = {"foolbox", "jinja2", "matplotlib", "ot", "sklearn", "tensorflow_datasets"}
    assert not loaded & (extras | heavy)
