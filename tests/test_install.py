"""A wheel built from the source distribution, with a compiler and without."""

import shutil
import tarfile
import zipfile

import pytest
from support import ROOT, python

import deel_style_lip as lip

CHECK = """
import deel_style_lip as lip
sigmas, _ = lip.linalg.power_iteration([[[3.0, 4.0]]])
print(lip.__file__, lip.native_status().active, float(sigmas[0]))
"""


@pytest.mark.parametrize("compiler", [True, False])
def test_the_wheel_works_outside_the_checkout(compiler, tmp_path):
    if compiler and not lip.native_status().active:
        pytest.skip("the native op is not in use")
    ignored = shutil.ignore_patterns(".*", "build", "demo", "*.so", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    environment = {} if compiler else {"CC": "/absent/cc", "CXX": "/absent/c++"}
    environment["CUDACXX"] = "/absent/nvcc"  # `make cuda` builds with it
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, **environment)
    (archive,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as members:
        shipped = {name.split("/")[-1] for name in members.getnames() if "/kernels/" in name}
    assert shipped == {file.name for file in (ROOT / "kernels").iterdir()}
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    result = python("-c", CHECK, cwd=tmp_path / "site", DEEL_STYLE_LIP_NATIVE="auto")
    location, active, sigma = result.stdout.split()
    assert location.startswith(str(tmp_path))
    assert (active, float(sigma)) == (str(compiler), pytest.approx(5))
    assert result.stderr.count("runs without its native op") == (not compiler)
