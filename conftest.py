"""What the tests and the docstring examples share."""

import os

os.environ["NO_GCE_CHECK"] = "true"  # TensorFlow Datasets: no cloud look-ups
os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin against the other workers

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=20, help="random cases for each property")


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", range(metafunc.config.getoption("cases")))


@pytest.fixture(autouse=True)
def _seeded_and_reset(doctest_namespace):
    doctest_namespace.update(keras=keras, ops=keras.ops, np=np)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")
