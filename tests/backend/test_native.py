import functools
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import blobs, cnn, needs_op, normal, run
from tensorflow.python.framework import kernels

import deel_style_lip as lip
from deel_style_lip.backend import native
from deel_style_lip.linalg import power

OP = b"DeelStyleLipPowerIteration"
needs_cuda = pytest.mark.skipif(
    not lip.native_status().gpu_kernels, reason="the GPU kernels are not built: see `make cuda`"
)


def holds_op(function, *arguments):
    graph = tf.function(function).get_concrete_function(*arguments).graph
    return OP in graph.as_graph_def().SerializeToString()


@needs_op
def test_layers_use_it_in_training_graphs_only():
    model, x = cnn(), tf.zeros((1, 8, 8, 2))
    assert holds_op(lambda x: model(x, training=True), x)
    assert not holds_op(lambda x: model(x), x)


@needs_op
def test_a_function_first_traced_with_it_still_compiles_under_xla():
    inner = tf.function(lambda m: lip.linalg.power_iteration([m], 30)[0])
    matrix = tf.constant([[3.0, 0], [0, 1]])
    assert holds_op(inner, matrix)
    np.testing.assert_allclose(inner(matrix), [3])
    np.testing.assert_allclose(tf.function(lambda m: inner(m), jit_compile=True)(matrix), [3])


@needs_op
def test_a_users_saved_function_does_not_hold_it(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda m: lip.linalg.power_iteration([m])[0])
    module.f(tf.eye(2))
    tf.saved_model.save(module, tmp_path)
    assert OP not in (tmp_path / "saved_model.pb").read_bytes()
    np.testing.assert_allclose(tf.saved_model.load(tmp_path).f(tf.eye(2)), [1])


def test_training_under_xla_matches(rng):
    x, y = blobs(rng, 32, (8, 8, 2))
    outputs = []
    for jit_compile in (False, True):
        keras.utils.set_random_seed(1)
        model = cnn()
        model.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in model.weights])
        model.compile(
            keras.optimizers.SGD(1e-3), lip.losses.MulticlassHKR(), jit_compile=jit_compile
        )
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        outputs.append(model(x))
    np.testing.assert_allclose(*outputs, atol=1e-4)


@needs_op
@pytest.mark.parametrize("damage", ["missing", "garbage", "truncated", "foreign"])
def test_a_bad_library_warns_once_and_changes_no_result(damage, rng, tmp_path, monkeypatch):
    matrices = [normal(rng, 9, 5)]
    expected = lip.linalg.power_iteration(matrices)[0]
    library = tmp_path / "_ops.so"
    if damage == "foreign":
        run("g++", "-shared", "-x", "c++", "/dev/null", "-o", library)
    elif damage != "missing":
        library.write_bytes(native._LIBRARY.read_bytes()[:9000] if damage == "truncated" else b"?")
    monkeypatch.setattr(native, "_LIBRARY", library)
    monkeypatch.setattr(native, "_load", functools.cache(native._load.__wrapped__))

    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "auto")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            np.testing.assert_allclose(lip.linalg.power_iteration(matrices)[0], expected, rtol=1e-6)
    (message,) = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert "compiler" in message
    assert not lip.native_status().active
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "require")
    with pytest.raises(RuntimeError, match="require"):
        lip.linalg.power_iteration(matrices)


def test_the_setting(monkeypatch):
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "off")
    assert lip.native_status() == lip.NativeStatus(False, "DEEL_STYLE_LIP_NATIVE=off")
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "yes")
    with pytest.raises(ValueError, match="auto"):
        lip.native_status()


@pytest.fixture
def gpu(monkeypatch):
    """Passes the CPU off as a GPU, so that its kernel takes the GPU kernel's trial."""
    monkeypatch.setattr(native, "_gpus", lambda: ["/device:CPU:0"])
    for name in ("_gpu_library", "_gpu_fault", "_warn_once"):
        monkeypatch.setattr(native, name, functools.cache(getattr(native, name).__wrapped__))


def devices_with_op(function, *arguments):
    graph = tf.function(function).get_concrete_function(*arguments).graph
    chosen = [op for op in graph.get_operations() if op.type == "DeviceIndex"]
    return [name.decode() for op in chosen for name in op.get_attr("device_names")]


def sigmas_of(matrix):
    return lip.linalg.power_iteration([matrix], 30)[0]


@needs_cuda
def test_the_gpu_library_registers_its_kernels_and_keeps_its_own_cuda_runtime():
    path = lip.native_status().gpu_kernels
    tf.load_op_library(str(path))
    found = {
        (kernel.device_type, kernel.constraint[0].allowed_values.list.type[0])
        for kernel in kernels.get_registered_kernels_for_op(OP.decode()).kernel
    }
    types = [tf.float32.as_datatype_enum, tf.float64.as_datatype_enum]
    assert found == {(device, dtype) for device in ("CPU", "GPU") for dtype in types}
    symbols = [line.split()[-1] for line in run("nm", "-D", path).stdout.splitlines()]
    assert symbols and not [name for name in symbols if name.lstrip("_").startswith("cuda")]


@needs_cuda
def test_a_gpu_kernel_is_tried_once_and_stays_out_of_xla_and_exports(gpu, monkeypatch, tmp_path):
    trial = mock.Mock(wraps=power._gpu_trial)
    monkeypatch.setattr(power, "_gpu_trial", trial)
    matrix, module = tf.constant([[3.0, 0], [0, 1]]), tf.Module()
    module.f = tf.function(sigmas_of)
    np.testing.assert_allclose(module.f(matrix), [3])  # the first use is inside a graph
    assert devices_with_op(sigmas_of, matrix) == ["CPU", "GPU"]
    assert trial.call_count == 1
    np.testing.assert_allclose(tf.function(lambda m: module.f(m), jit_compile=True)(matrix), [3])
    tf.saved_model.save(module, tmp_path)
    assert OP not in (tmp_path / "saved_model.pb").read_bytes()


@needs_op
def test_without_gpu_kernels_a_gpu_gets_the_twin_in_silence(gpu, monkeypatch, recwarn):
    monkeypatch.setattr(native, "_gpu_libraries", list)
    assert devices_with_op(sigmas_of, tf.eye(2)) == ["CPU"]
    assert lip.native_status().gpu_kernels is None
    assert RuntimeWarning not in [warning.category for warning in recwarn]


@needs_cuda
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("mismatch", "differs from its twin"),
        ("not a number", "differs from its twin"),
        ("architecture", "no kernel image"),
        ("version", "another version of TensorFlow"),
        ("truncated", "damaged"),
    ],
)
def test_a_faulty_gpu_kernel_warns_once_and_gives_way(fault, words, gpu, monkeypatch, tmp_path):
    real = power._native

    def faulty(*arguments):
        if fault == "architecture":
            raise tf.errors.InternalError(None, None, "no kernel image is available")
        sigmas, lefts, rights = real(*arguments)
        return (
            sigmas,
            lefts,
            [*rights[:-1], rights[-1] * (1.001 if fault == "mismatch" else np.nan)],
        )

    monkeypatch.setattr(power, "_native", faulty)
    if fault in ("version", "truncated"):
        built = native._gpu_library.__wrapped__()
        path = tmp_path / ("_cuda_for_1_0.abi3.so" if fault == "version" else built.name)
        path.write_bytes(built.read_bytes()[:9000])
        monkeypatch.setattr(native, "_gpu_libraries", lambda: [path])

    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "auto")
    matrix = tf.constant([[3.0, 0], [0, 1]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sigmas, (vector,) = lip.linalg.power_iteration([matrix], 30)
        np.testing.assert_allclose([sigmas[0], abs(vector[0])], [3, 1], rtol=1e-6)
        assert not holds_op(sigmas_of, matrix)
    (message,) = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert words in message and "nvcc" in message
    monkeypatch.setenv("DEEL_STYLE_LIP_NATIVE", "require")
    with pytest.raises(RuntimeError, match=words):
        sigmas_of(matrix)
