"""Killed, resumed and distributed runs all end where one unbroken process does."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ON_JAX, PROGRAMS, ROOT, Crash, blobs, python

import deel_style_lip as lip

NEVER = -1


def job(folder, engine, fatal_step=NEVER, name="result"):
    return [PROGRAMS / "job.py", folder, engine, fatal_step, name]


def run_job(folder, engine, fatal_step=NEVER, **environment):
    environment["PYTHONPATH"] = str(ROOT / "tests")
    result = python(*job(folder, engine, fatal_step), check=fatal_step == NEVER, **environment)
    assert result.returncode == (0 if fatal_step == NEVER else -9), result.stderr


def assert_same_end(path, reference, epochs):
    found = np.load(path)
    assert found["epochs"] == epochs
    for key in ("weights", "logs", "bound"):
        np.testing.assert_allclose(found[key], reference[key], rtol=1e-4, atol=1e-4)
    assert not (path.parent / "backup.npz").exists()


def run_workers(folder, fatal_step):
    """Two processes on loopback. If the second is killed, the first is stopped after it."""
    with socket.socket() as first, socket.socket() as second:
        for free in (first, second):
            free.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second)]}
    with contextlib.ExitStack() as stack:
        workers = []
        for index, step in enumerate((NEVER, fatal_step)):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config, "PYTHONPATH": str(ROOT / "tests")}
            environment["no_grpc_proxy"] = "127.0.0.1"
            command = [sys.executable, *map(str, job(folder, "workers", step, f"worker{index}"))]
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(workers[-1].kill)
        assert workers[1].wait(240) == (0 if fatal_step == NEVER else -9)
        assert fatal_step != NEVER or workers[0].wait(60) == 0


@pytest.mark.slow
def test_replicas_and_workers_end_where_one_device_does_though_one_is_killed(tmp_path):
    run_job(tmp_path, "single")
    reference = dict(np.load(tmp_path / "result.npz"))
    run_job(tmp_path, "mirrored")
    assert_same_end(tmp_path / "result.npz", reference, epochs=4)

    run_workers(tmp_path, fatal_step=10)
    run_workers(tmp_path, NEVER)
    for index in (0, 1):
        assert_same_end(tmp_path / f"worker{index}.npz", reference, epochs=2)


@pytest.mark.slow
def test_data_parallel_on_jax_ends_where_one_device_does_though_it_is_killed(tmp_path):
    run_job(tmp_path, "single", **ON_JAX)
    reference = dict(np.load(tmp_path / "result.npz"))
    for fatal_step in (8, NEVER):
        run_job(tmp_path, "data-parallel", fatal_step, **ON_JAX, JAX_NUM_CPU_DEVICES="2")
    assert_same_end(tmp_path / "result.npz", reference, epochs=2)


def train(folder, data, *callbacks, units=8, **options):
    keras.utils.set_random_seed(0)
    body = [lip.layers.SpectralDense(units), keras.layers.Dropout(0.3), lip.layers.GroupSort2()]
    model = keras.Sequential([keras.Input((6,)), *body, lip.layers.FrobeniusDense(3)])
    model.compile(keras.optimizers.Adam(0.05, use_ema=True), lip.losses.MulticlassHKR())
    options = {"epochs": 4, "callbacks": callbacks, "verbose": 0, **options}
    lip.resumable_fit(model, *data, backup_dir=folder, **options)
    return model


@pytest.mark.parametrize("as_dataset", [False, True])
def test_shuffling_dropout_and_adam_resume_exactly(as_dataset, rng, tmp_path):
    data = blobs(rng, 100)
    data = [tf.data.Dataset.from_tensor_slices(data).batch(32)] if as_dataset else data
    for step in (2, 6, 15):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "new", data, Crash(step))
    resumed, unbroken = train(tmp_path / "new", data), train(tmp_path / "new", data)
    assert resumed.history.epoch == [3] and unbroken.history.epoch == [0, 1, 2, 3]
    assert all(map(np.array_equal, resumed.get_weights(), unbroken.get_weights()))


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_each_epoch_has_each_sample_once_in_an_order_of_its_own(drop_remainder):
    batches = lip.data.pipelines.Shuffled((np.arange(10), None, None), 4, 0, drop_remainder)
    epochs = np.concatenate(list(batches.dataset(0, 3))).reshape(3, -1)
    assert [len(set(epoch)) for epoch in epochs] == [8 if drop_remainder else 10] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_the_backup_of_another_run_is_refused_and_kept(rng, tmp_path):
    data = blobs(rng, 64)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, data, Crash(step=5))
    saved = (tmp_path / "backup.npz").read_bytes()
    for other, options in [
        (blobs(rng, 64), {}),
        *((data, {key: 2}) for key in ("units", "seed", "batch_size", "epochs")),
    ]:
        with pytest.raises(ValueError, match="another run"):
            train(tmp_path, other, **options)
    assert (tmp_path / "backup.npz").read_bytes() == saved
    (tmp_path / "backup.npz").write_bytes(saved[:500])
    with pytest.raises(ValueError, match="no backup that can be read"):
        train(tmp_path, data)


def test_bad_arguments(rng, tmp_path):
    x, y = blobs(rng, 64)
    with pytest.raises(ValueError, match=r"one length.*\[63, 64\]"):
        train(tmp_path, (x, y[1:]))
    with pytest.raises(ValueError, match="has 2 steps"):
        train(tmp_path, (x, y), steps_per_epoch=1)
    with pytest.raises(TypeError, match="shuffle"):
        train(tmp_path, (x, y), shuffle=True)
    with pytest.raises(ValueError, match="compile"):
        lip.resumable_fit(keras.Sequential(), x, y, backup_dir=tmp_path, epochs=1)
