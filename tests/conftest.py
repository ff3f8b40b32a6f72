import numpy as np
import pytest

import deel_style_lip as lip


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
