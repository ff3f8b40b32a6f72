"""Every way in which Keras copies or saves a model keeps `k_coef_lip`, or is refused."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import mlp, normal, scramble

import deel_style_lip as lip

OWN = {"k_coef_lip": 2, "metadata": {"a": [1]}}


def functional(**options):
    inputs = keras.Input((6,))
    return lip.Model(inputs, lip.layers.SpectralDense(3)(inputs), **options)


def with_weights(other, model):
    other.set_weights(model.get_weights())
    return other


def reloaded(model, path):
    keras.saving.save_model(model, path)
    return keras.models.load_model(path)


@pytest.mark.parametrize("make", [mlp, functional])
def test_copies_keep_the_constant_and_the_metadata(make, rng, tmp_path):
    model, x = scramble(make(**OWN), rng), normal(rng, 3, 6)
    copies = [
        copy.copy(model),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        reloaded(model, tmp_path / "m.keras"),
        with_weights(type(model).from_config(model.get_config()), model),
        with_weights(keras.models.model_from_json(model.to_json()), model),
    ]
    if make is functional:
        copies.append(with_weights(keras.models.clone_model(model), model))
        copies.append(keras.models.clone_model(model, clone_function=lambda layer: layer))
    for other in copies:
        assert (other.k_coef_lip, other.metadata) == (2, {"a": [1]})
        np.testing.assert_allclose(other(x), model(x), atol=1e-5)


@pytest.mark.parametrize("make", [mlp, functional])
def test_rebuilt_and_exported_models_have_the_same_outputs(make, rng, tmp_path):
    model, x = scramble(make(**OWN), rng), normal(rng, 3, 6)
    rebuilt, expected = keras.Model(model.inputs[0], model.outputs[0]), model(x)
    outer = keras.Sequential([keras.Input((6,)), model])
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    others = [
        rebuilt,
        with_weights(keras.models.clone_model(rebuilt), model),
        with_weights(keras.models.clone_model(outer), model),
        reloaded(outer, tmp_path / "outer.h5"),
        served.serve,
        *([keras.Model(model.input, model.output)] if make is functional else []),
    ]
    for other in others:
        np.testing.assert_allclose(other(x), expected, atol=1e-5)
    assert lip.lipschitz_bound(rebuilt).value == pytest.approx(lip.lipschitz_bound(model).value)


@pytest.mark.parametrize("lost", OWN)
def test_the_routes_that_would_lose_them_are_refused(lost, tmp_path):
    model, file = mlp(**{lost: OWN[lost]}), tmp_path / "m.h5"
    outer = keras.Sequential([keras.Input((6,)), model])
    for source in (model, outer):
        with pytest.raises(ValueError, match=f"clone_model` would lose the `{lost}`.*from_config"):
            keras.models.clone_model(source, recursive=True)
    for source in (model, functional(**{lost: OWN[lost]})):
        file.write_text("earlier")
        with pytest.raises(ValueError, match=f"h5 file would lose the `{lost}`.*`.keras`"):
            source.save(file)
        assert file.read_text() == "earlier"
        with pytest.raises(ValueError, match="h5 file would lose"):
            keras.saving.save_model(source, file)


@pytest.mark.parametrize("make", [mlp, functional])
def test_a_model_with_nothing_to_lose_takes_those_routes(make, rng, tmp_path):
    model, x = scramble(make(), rng), normal(rng, 3, 6)
    model.save(tmp_path / "m.h5")
    loaded = keras.models.load_model(tmp_path / "m.h5")
    for other in (loaded, with_weights(keras.models.clone_model(model), model)):
        np.testing.assert_allclose(other(x), model(x), atol=1e-5)
