import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import PROGRAMS, ROOT, blobs, cnn, normal, run

import deel_style_lip as lip
from deel_style_lip import native

OP = b"DeelStyleLipPowerIteration"
needs_op = pytest.mark.skipif(not lip.native_status().active, reason="the native op is not in use")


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
def test_the_raw_op_refuses_wrong_shapes_and_runs_concurrently(rng):
    op = native._load()[0].deel_style_lip_power_iteration
    for matrix, start in [(tf.ones((2, 3)), tf.ones(2)), (tf.ones(3), tf.ones(3))]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="matrix 0"):
            op([matrix], [start], iterations=1, threads=1)
    matrices = [tf.constant(normal(rng, 400, 300))] * 4
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: lip.linalg.power_iteration(matrices)[0].numpy(), range(8))
    assert len(np.unique(list(results))) == 1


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


@needs_op
def test_the_core_on_every_instruction_set_under_sanitizers(tmp_path):
    sources = [PROGRAMS / "check_core.cc", ROOT / "kernels" / "power_iteration.cc"]
    flags = ["-std=c++17", "-O2", "-fopenmp-simd", "-pthread", "-Wall", "-Werror"]
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    run("g++", *flags, *sanitizers, "-I", ROOT / "kernels", *sources, "-o", tmp_path / "check")
    assert "agree" in run(tmp_path / "check").stdout
