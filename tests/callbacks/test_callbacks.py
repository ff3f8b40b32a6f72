"""The callbacks for kernels and for the parameters of a loss. These also run on JAX."""

import keras
import numpy as np
import oracles
import pytest
import tensorflow as tf
from support import Crash, blobs, mlp, scramble

import deel_style_lip as lip
from deel_style_lip import callbacks, layers, losses

containers = pytest.mark.parametrize("container", [lip.Sequential, keras.Sequential])


def network(container, loss, rate, **options):
    keras.utils.set_random_seed(0)
    model = container([keras.Input((6,)), *mlp().layers])
    model.compile(keras.optimizers.Adam(rate), loss, **options)
    return model


@containers
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_schedule_reaches_a_step_that_was_compiled_before(container, jit_compile, rng):
    model = network(container, losses.MulticlassHKR(alpha=1), 0.0, jit_compile=jit_compile)
    x, y = blobs(rng, 32)
    model.fit(x, y, verbose=0)
    schedule = [
        callbacks.LossParamScheduler("alpha", [2, 8], [2, 4]),
        callbacks.LossParamLog("alpha"),
    ]
    history = model.fit(x, y, epochs=5, callbacks=schedule, verbose=0).history
    assert history["alpha"] == [2, 2, 5, 8, 8]
    expected = [float(losses.MulticlassHKR(alpha)(y, model(x))) for alpha in history["alpha"]]
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-5)
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected[-1], 1e-5)


@containers
def test_a_schedule_resumes_after_backup_and_restore(container, rng, tmp_path):
    x, y = blobs(rng, 64)

    def train(*others):
        model = network(container, losses.MulticlassSoftHKR(alpha_mean=0.8, min_margin=0.2), 0.05)
        schedule = callbacks.LossParamScheduler("alpha", [1, 50], [0, 16])
        model.fit(x, y, 16, 4, 0, [schedule, *others], shuffle=False)
        return model

    with pytest.raises(KeyboardInterrupt):
        train(keras.callbacks.BackupAndRestore(tmp_path / "backup"), Crash(step=10))
    resumed, unbroken = train(keras.callbacks.BackupAndRestore(tmp_path / "backup")), train()
    assert len(resumed.history.history["loss"]) == 2
    np.testing.assert_allclose(resumed(x), unbroken(x), atol=1e-5)


def test_a_schedule_can_start_anew_and_is_saved_where_it_stands(rng, tmp_path, capsys):
    model, (x, y) = (
        network(lip.Sequential, losses.TauCategoricalCrossentropy(1), 0.0),
        blobs(rng, 32),
    )
    model.fit(x, y, epochs=3, verbose=0)
    schedule = [
        callbacks.LossParamScheduler("tau", [1, 11], [0, 10], step=0),
        callbacks.LossParamLog("tau", rate=2),
    ]
    logs = [model.fit(x, y, epochs=3, callbacks=schedule, verbose=v).history["tau"] for v in (0, 2)]
    assert logs == [[1, 2, 3], [4, 5, 6]]
    assert capsys.readouterr().out.count("TauCategoricalCrossentropy tau: ") == 2
    model.save(tmp_path / "model.keras")
    assert float(keras.models.load_model(tmp_path / "model.keras").loss.tau) == 6


def test_a_schedule_serves_a_users_loss_and_several_outputs(rng):
    class Scaled(keras.Loss):
        def __init__(self):
            super().__init__()
            self.alpha = keras.Variable(1.0, trainable=False)

        def call(self, y_true, y_pred):
            return self.alpha + 0 * keras.ops.sum(y_pred, axis=1)

    body, (x, y) = mlp(), blobs(rng, 32)
    model = keras.Model(body.inputs[0], [body.outputs[0], body.outputs[0] * 1])
    model.compile(keras.optimizers.SGD(0.0), [Scaled(), losses.MulticlassHKR()])
    schedule = callbacks.LossParamScheduler("alpha", [7], [0])
    total = model.fit(x, [y, y], callbacks=[schedule], verbose=0).history["loss"][0]
    assert total == pytest.approx(7 + float(losses.MulticlassHKR(7)(y, body(x))), 1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: callbacks.LossParamScheduler("tau", [1], [0]), "'tau'.*'alpha', 'min_margin'"),
        (lambda: callbacks.LossParamLog("tau"), "'tau'"),
        (lambda: callbacks.LossParamScheduler("alpha", [1, -1], [0, 5]), "`alpha`"),
        (lambda: callbacks.LossParamScheduler("alpha", [1, 2], [5, 0]), "rising order"),
        (lambda: callbacks.LossParamScheduler("alpha", [1, 2], [0]), "one length"),
        (lambda: callbacks.MonitorCallback(["typo"], "unused"), "'typo'.*spectral_dense"),
        (lambda: callbacks.MonitorCallback(None, "unused", what="min"), "`what`"),
    ],
)
def test_bad_arguments_are_named_before_the_first_step(make, message, rng):
    model = network(lip.Sequential, losses.MulticlassHKR(), 0.1)
    with pytest.raises(ValueError, match=message):
        model.fit(*blobs(rng), callbacks=[make()], verbose=0)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("options", [{}, {"on_epoch": False, "on_batch": True}])
def test_condensing_reaches_nested_layers_of_a_plain_model(options, rng):
    inner = keras.Sequential([keras.Input((6,)), layers.SpectralDense(3, eps_bjorck=None)])
    model, (x, y) = scramble(keras.Sequential([keras.Input((6,)), inner]), rng), blobs(rng)
    model.compile(keras.optimizers.Adam(0.1), losses.MulticlassHKR())
    model.fit(x, y, callbacks=[callbacks.CondenseCallback(**options)], verbose=0)
    assert oracles.singular_values(model.weights[0])[0] == pytest.approx(1, 1e-5)


def events(folder):
    (file,) = (folder / "metrics").iterdir()
    records = (tf.compat.v1.Event.FromString(r.numpy()) for r in tf.data.TFRecordDataset(str(file)))
    return {(value.tag, event.step): value for event in records for value in event.summary.value}


def test_singular_values_go_to_tensorboard(rng, tmp_path):
    body = [layers.SpectralDense(4, k_coef_lip=3, name="ours"), keras.layers.Dense(3, name="stock")]
    model = keras.Sequential([keras.Input((6,)), keras.Sequential(body, name="body")])
    model.compile("adam", losses.MulticlassHKR())
    monitors = [
        callbacks.MonitorCallback(None, tmp_path / "free"),
        callbacks.MonitorCallback("ours", tmp_path / "applied", "wbar", "all", on_batch=True),
    ]
    model.fit(*blobs(rng, 64), epochs=2, callbacks=monitors, verbose=0)

    free, applied = events(tmp_path / "free"), events(tmp_path / "applied")
    assert set(free) == {(f"body/{n}_kernel_sigmas", s) for n in ("ours", "stock") for s in (2, 4)}
    largest = oracles.singular_values(body[1].kernel)[0]
    assert free["body/stock_kernel_sigmas", 4].simple_value == pytest.approx(largest)
    assert list(applied) == [("body/ours_wbar_sigmas", step) for step in (1, 2, 3, 4)]
    histogram = applied["body/ours_wbar_sigmas", 4].histo
    assert (histogram.num, histogram.min, histogram.max) == pytest.approx((4, 3, 3), 1e-4)
