import os

os.environ["NO_GCE_CHECK"] = "true"  # TensorFlow Datasets: no cloud look-ups
os.environ["MPLBACKEND"] = "agg"

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

import deel_style_lip as lip  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded_and_reset():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["native", "portable"])
def path(request, monkeypatch):
    """Runs a test with the native op, and with its twin."""
    if request.param == "portable":
        monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    elif not lip.native_status().active:
        pytest.skip("the native op is not in use")
    return request.param


@pytest.fixture
def tfds():
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets
