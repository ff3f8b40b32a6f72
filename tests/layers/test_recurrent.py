"""Recurrent layers, against a float64 loop that shares no code with them."""

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from keras import layers
from support import normal, scramble

import deel_style_lip as lip
from deel_style_lip.layers import FrobeniusDense, LipschitzRNN, LipschitzRNNCell, SpectralDense

SLACK = 1 + 1e-5


def unrolled(layer, x, state=None):
    """The outputs of one sequence, and their Jacobian in its steps."""
    dense, units = layer.cell.dense, layer.units
    kernel, bias = np.float64(dense.effective_kernel()), np.float64(dense.bias)
    h, moved, outputs, rows = (
        np.zeros(units) if state is None else state,
        np.zeros((x.size, units)),
        [],
        [],
    )
    for time in range(len(x))[:: -1 if layer.go_backwards else 1]:
        z = np.concatenate([h, x[time]]) @ kernel + bias
        tangent = moved @ kernel[:units]
        tangent[time * x.shape[1] : (time + 1) * x.shape[1]] += kernel[units:]
        order = (np.argsort(z.reshape(-1, 2), axis=1) + np.arange(0, len(z), 2)[:, None]).ravel()
        (h, y), (moved, row) = np.split(z[order], [units]), np.split(tangent[:, order], [units], 1)
        outputs.append(y)
        rows.append(row)
    return (np.array(outputs), np.hstack(rows)) if layer.return_sequences else (h, moved)


def built(layer, length=None, features=3):
    return keras.Sequential([keras.Input((length, features)), layer])


@pytest.mark.parametrize("length", [1, 2, 37, 2000])
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("scale", [None, 1e-20, 30])
def test_the_jacobian_is_within_the_bound_at_any_length(length, sequences, scale, rng):
    layer = LipschitzRNN(
        2 if length > 100 else 6, return_sequences=sequences, go_backwards=scale == 30
    )
    model = built(layer, features=1)
    if scale:
        model.set_weights([scale * normal(rng, *w.shape) for w in model.get_weights()])
    x, bound = normal(rng, length, 1), lip.lipschitz_bound(model).value
    expected, jacobian = unrolled(layer, x)
    np.testing.assert_allclose(
        model.predict(x[None], verbose=0)[0], expected, atol=2e-4 * (1 + np.abs(expected).max())
    )
    gram = jacobian @ jacobian.T if sequences else jacobian.T @ jacobian
    assert 0 < np.linalg.eigvalsh(gram)[-1] ** 0.5 <= bound <= SLACK


def test_a_sequence_can_be_run_in_parts_or_by_the_cell(rng):
    layer = LipschitzRNN(4, return_sequences=True, return_state=True, k_coef_lip=0.5)
    x = normal(rng, 2, 7, 3)
    whole, last = layer(x)
    first, state = layer(x[:, :3])
    second, again = layer(x[:, 3:], initial_state=[state])
    np.testing.assert_allclose(np.concatenate([first, second], 1), whole, atol=1e-5)
    np.testing.assert_allclose(again, last, atol=1e-5)
    np.testing.assert_allclose(layers.RNN(layer.cell, return_sequences=True)(x), whole, atol=1e-5)
    assert (
        LipschitzRNNCell.from_config(layer.cell.get_config()).get_config()
        == layer.cell.get_config()
    )


def stacked(length=None):
    both = layers.Bidirectional(LipschitzRNN(4, return_sequences=True))
    both.supports_masking = True
    stack = [layers.Masking(-9.0), SpectralDense(4), both, LipschitzRNN(6), FrobeniusDense(3)]
    return lip.Sequential([keras.Input((length, 3)), *stack])


def test_padding_changes_no_output_and_no_radius(rng):
    model, x = scramble(stacked(), rng), normal(rng, 4, 5, 3)
    padded = np.pad(x, [(0, 0), (2, 3), (0, 0)], constant_values=-9)
    np.testing.assert_allclose(model(padded), model(x), atol=1e-4)
    np.testing.assert_allclose(lip.vanilla_export(model)(padded), model(x), atol=1e-4)
    found = lip.certify(model, padded)
    np.testing.assert_allclose(found.radii, lip.certify(model, x).radii, atol=0.03)
    assert "padding" in found.subject and found.median_radius > 0.1
    assert lip.lipschitz_bound(model).shares[-2].cumulative <= 2**0.5 * SLACK
    assert (lip.attacks.attack(model, padded, attacks="deepfool").examples[:, :2] == -9).all()
    ragged = lip.certify(model, [x[0], x[1, :2]])
    assert ragged.radii[0] == pytest.approx(lip.certify(model, x[:1]).radii[0], rel=1e-4)


def test_a_radius_ends_before_a_step_could_become_padding(rng):
    model = scramble(stacked(), rng)
    x = 5 * normal(rng, 8, 4, 3)
    x[:, 2] = [-9, -9, -9.01]
    assert 0.009 < lip.certify(model, x).radii.max() < 0.01


@pytest.mark.parametrize("merge", ["sum", "ave", "concat", None])
@pytest.mark.parametrize("sequences", [False, True])
def test_both_directions_with_their_states(merge, sequences, rng):
    x, first, second = keras.Input((4, 3)), keras.Input((2,)), keras.Input((2,))
    wrapper = layers.Bidirectional(
        LipschitzRNN(2, return_sequences=sequences, return_state=True), merge
    )
    model = scramble(
        keras.Model([x, first, second], wrapper(x, initial_state=[first, second])), rng
    )
    given = [normal(rng, 2, 4, 3), normal(rng, 2, 2), normal(rng, 2, 2)]
    for found, expected in zip(lip.vanilla_export(model)(given), model(given), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert lip.lipschitz_bound(model).value < 3.5


@pytest.mark.parametrize("rate", [0.5, 1.0, 1.1])
@pytest.mark.parametrize("sequences", [False, True])
def test_a_stock_simple_rnn_gets_its_true_bound(rate, sequences):
    def model(length):
        found = built(layers.SimpleRNN(1, "linear", return_sequences=sequences), length, 1)
        found.set_weights([np.float32([[2]]), np.float32([[rate]]), np.float32([0])])
        return found

    jacobian = np.float64(model(20)(np.eye(20)[..., None])).reshape(20, -1)
    true, bound = np.linalg.norm(jacobian, 2), lip.lipschitz_bound(model(20)).value
    assert true * (1 - 1e-6) <= bound <= true * SLACK
    if rate < 1:
        assert lip.lipschitz_bound(model(None)).value == pytest.approx(
            4 if sequences else 2 / 0.75**0.5
        )
    else:
        with pytest.raises(lip.UnboundedError, match="length that is unknown"):
            lip.lipschitz_bound(model(None))


def test_random_recurrent_models_stay_within_their_allowance(case):
    rng = np.random.default_rng(case)
    length, size = int(rng.choice([1, 9, 300])), 10.0 ** rng.integers(-3, 4)
    layer = LipschitzRNN(
        4, return_sequences=bool(rng.integers(2)), go_backwards=bool(rng.integers(2))
    )
    model = scramble(built(layer, rng.choice([None, length])), rng)
    x = (size * (normal(rng, length, 3) + rng.integers(2))).astype("float32")
    lower, upper = lip.certify(model, x[None], task="regression").interval(0)
    exact = unrolled(layer, np.float64(x))[0]
    assert ((lower[0] <= exact) & (exact <= upper[0])).all()
    assert (upper - lower).max() < 1e-4 * length * (np.abs(exact).max() + size + 1) * length**0.5


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ([layers.LSTM(2)], "LipschitzRNN"),
        ([layers.Bidirectional(layers.GRU(2))], "LipschitzRNN"),
        ([layers.Bidirectional(LipschitzRNN(2), "mul")], "merge_mode"),
        ([layers.SimpleRNN(2, "softmax")], "functions of each entry"),
        ([layers.Masking(), layers.SimpleRNN(2)], "mask"),
        ([layers.Masking(), layers.GlobalAveragePooling1D()], "mask"),
        ([layers.Dense(2), layers.Masking(), LipschitzRNN(2)], "must read an input"),
        ([layers.Masking(), layers.Conv1D(2, 1), LipschitzRNN(2)], "drops the mask"),
    ],
)
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
def test_what_has_no_constant_is_refused(stack, message):
    with pytest.raises(lip.UnboundedError, match=message):
        lip.lipschitz_bound(keras.Sequential([keras.Input((4, 3)), *stack]))


@pytest.mark.parametrize("kind", runtimes.FORMATS)
@pytest.mark.parametrize("length", [None, 40])
def test_served_files_return_the_radius(kind, length, rng, tmp_path):
    model, x = scramble(stacked(length), rng), normal(rng, 3, 40, 3)
    x[0, 30:] = -9
    found, expected = runtimes.served(kind, model, tmp_path / "served")(x), lip.certify(model, x)
    assert expected.radii.any()
    np.testing.assert_allclose(found["radius"], expected.radii, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "name"), zip(runtimes.FORMATS, ["1", "a.tflite", "a.onnx"], strict=True)
)
def test_one_step_at_a_time_gives_the_prediction(kind, name, rng, tmp_path):
    stack = [
        layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]),
        LipschitzRNN(4, return_sequences=True),
    ]
    stack += [SpectralDense(4), layers.SimpleRNN(3), FrobeniusDense(2)]
    model, x = lip.Sequential([keras.Input((9, 3)), *stack], k_coef_lip=2), normal(rng, 2, 9, 3)
    size = lip.export_step(model, tmp_path / name)["state_size"]
    step, found = (
        getattr(runtimes, kind)(tmp_path / name),
        {"next_state": np.zeros((2, size), "float32")},
    )
    for time in range(9):
        found = step({"inputs": np.ascontiguousarray(x[:, time]), "state": found["next_state"]})
    np.testing.assert_allclose(found["outputs"], model(x), atol=1e-5)
    with pytest.raises(ValueError, match="runs backwards"):
        lip.export_step(stacked(), tmp_path / "other")


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("activation", ["group_sort2", "tanh"])
def test_the_gradient_in_training_is_that_of_the_loop(sequences, activation, rng):
    layer = LipschitzRNN(4, activation, return_sequences=sequences, return_state=True)
    x, state, mask = (
        tf.constant(normal(rng, 3, 6, 2)),
        tf.constant(normal(rng, 3, 4)),
        rng.random((3, 6)) < 0.7,
    )

    def gradients(training):
        with tf.GradientTape() as tape:
            tape.watch([x, state])
            outputs, last = layer(x, initial_state=state, mask=tf.constant(mask), training=training)
            total = tf.reduce_sum(tf.sin(outputs)) + tf.reduce_sum(last**3)
        return tape.gradient(total, [x, state, *layer.trainable_weights])

    for found, expected in zip(*(gradients(False), tf.function(gradients)(True)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_no_proof_or_attack_moves_the_padding_through_another_branch():
    inputs, masked, raw = keras.Input((2, 1)), *(layers.Dense(1, use_bias=False) for _ in range(2))
    flat = layers.Flatten()
    model = keras.Model(inputs, masked(flat(layers.Masking(10.0)(inputs))) + raw(flat(inputs)))
    masked.set_weights([np.array([[0.0], [0.09]])])
    raw.set_weights([np.array([[1.0], [0.05]])])
    x = np.float32([[[0.5], [10]]])  # the output is 1, and falls to 0 at a distance of 1
    found = lip.verify(model, x, epsilon=1.2)
    assert found.refuted.all() and found.radii < 1 and found.examples[0, 1] == 10
    assert lip.verify(model, x, epsilon=1.2, task="regression").interval[0] < -0.2
    assert lip.attacks.attack(model, x).distances == pytest.approx(1, abs=1e-3)
    assert "padding is at the same steps" in repr(lip.lipschitz_bound(model))


def test_two_directions_add_up_at_an_unknown_length():
    wrapper = layers.Bidirectional(LipschitzRNN(2, return_sequences=True), "ave")
    assert lip.lipschitz_bound(built(wrapper)).value <= SLACK
