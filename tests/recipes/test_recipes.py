import dataclasses

import numpy as np
import pytest
from support import blobs

from deel_style_lip import recipes

SMALL = {"width": 16, "depth": 1, "epochs": 12, "batch_size": 32}


@pytest.mark.parametrize(
    ("shape", "epsilon", "recipe", "network", "shifted"),
    [
        ((28, 28), 1.0, "quick", "mlp", False),
        ((28, 28), 1.0, "best", "convnet", True),
        ((3, 20, 20), 8.0, "best", "mlp", True),
        ((200, 2), 1.0, "best", "convnet", False),
        ((200,), 0.1, "best", "mlp", False),
        ((28, 28, 1), 1.0, "paper", "table4", False),
        ((32, 32, 3), 1.0, "paper", "table5", False),
        ((200,), 1.0, "paper", "table3", False),
    ],
)
def test_the_plan_follows_the_shape_and_the_radius(shape, epsilon, recipe, network, shifted, rng):
    plan = recipes.plan(rng.normal(size=(30, *shape)), epsilon, recipe)
    assert (plan.network, plan.shifted > 0) == (network, shifted)


def test_a_rare_class_of_signals_is_learnt(rng):
    x, y = blobs(rng, 400, (64, 2), classes=2)
    kept = (y == 0) | (np.arange(400) < 16)
    plan = dataclasses.replace(recipes.plan(x, 0.5, "best"), **SMALL)
    trained = recipes.train(x[kept], 2 * y[kept] - 1, 0.5, plan)
    assert plan.network == "convnet"
    assert np.bincount(trained.validation.labels).tolist() == [20, 1]
    assert (trained.model.predict(x[~kept], verbose=0).argmax(axis=1) == 1).mean() > 0.95


def test_an_interrupted_run_ends_where_an_unbroken_one_does(rng, tmp_path):
    x, y = blobs(rng, 96, (16, 16))
    plan = dataclasses.replace(recipes.plan(x, 9.0, "best"), **{**SMALL, "epochs": 4})
    assert plan.shifted

    def interrupt(done, total, certificate):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recipes.train(x, y, 9.0, plan, backup_dir=tmp_path, progress=interrupt)
    with pytest.raises(ValueError, match="another run"):
        recipes.train(x, y, 8.0, plan, backup_dir=tmp_path)
    seen = []
    resumed = recipes.train(
        x, y, 9.0, plan, backup_dir=tmp_path, progress=lambda done, *_: seen.append(done)
    ).model
    assert seen == [3, 4]
    assert not any(tmp_path.iterdir())
    np.testing.assert_equal(
        resumed.get_weights(), recipes.train(x, y, 9.0, plan).model.get_weights()
    )
    np.testing.assert_array_equal(resumed(x), resumed(x))  # it does not go on shifting


def test_the_papers_recipe(rng):
    x, y = blobs(rng, 128)
    trained = recipes.train(x, np.eye(3)[y], 0.5, "paper")
    assert trained.model.loss.name == "MulticlassHKR"
    assert trained.validation.certified_accuracy(0.5) > 0.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": [1] * 6}, "two classes"),
        ({"y": list("ababab")}, "must be numbers"),
        ({"y": [0, 1, 2, 0, 1, -3]}, "class numbers"),
        ({"y": [0, 1, 0, 1, 0, 10**9]}, "At most 10000"),
        ({"y": [0, 1]}, "one label for each"),
        ({"x": np.ones((6, 2))}, "are equal"),
        ({"x": np.full((6, 2), np.nan)}, "NaN"),
        ({"epsilon": -1}, "`epsilon`"),
        ({"recipe": "fast"}, "`recipe`"),
        ({"validation_data": (np.ones((2, 5)), [0, 1])}, "shape"),
    ],
)
def test_what_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        recipes.train(**{"x": np.eye(6)[:, :2], "y": [0, 1] * 3, "epsilon": 0.1, **changes})
