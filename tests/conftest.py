import numpy as np
import pytest

import deel_style_lip as lip
from deel_style_lip_cli.main import main


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def native_op():
    if not lip.native_status().active:
        pytest.skip("the native op is not in use")


@pytest.fixture(params=["native", "portable"])
def path(request, monkeypatch):
    """Runs a test with the native op, and with its twin."""
    if request.param == "portable":
        monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    else:
        request.getfixturevalue("native_op")
    return request.param


@pytest.fixture
def tfds():
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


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
