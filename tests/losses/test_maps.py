"""Losses on maps of pixels, with an ignored label, and on several labels."""

import numpy as np
import pytest
from support import mlp, normal

import deel_style_lip as lip
from deel_style_lip import losses

LOSSES = [
    (losses.MulticlassHKR, (), 3),
    (losses.MulticlassKR, (), 3),
    (losses.HKR, (), 1),
    (losses.MultiMargin, (), 3),
    (losses.MulticlassLseHKR, (), 3),
    (losses.TauCategoricalCrossentropy, (2,), 3),
    (losses.TauBinaryCrossentropy, (2,), 1),
    (losses.OffsetCrossentropy, (1,), 3),
    (losses.RadiusLoss, (0.5,), 3),
    (losses.RadiusLoss, (0.5,), 1),
]


@pytest.mark.filterwarnings("ignore:This RadiusLoss")
@pytest.mark.parametrize(("kind", "arguments", "outputs"), LOSSES)
def test_a_map_has_the_loss_of_its_marked_pixels(kind, arguments, outputs, rng):
    logits, y = normal(rng, 4, 3, 5, outputs), rng.integers(max(outputs, 2), size=(4, 3, 5))
    whole = float(kind(*arguments)(y.ravel(), logits.reshape(-1, outputs)))
    for spelling in (y, y[..., None], np.eye(outputs)[y] if outputs > 1 else y > 0):
        assert float(kind(*arguments)(spelling, logits)) == pytest.approx(whole, rel=1e-5)
    assert float(kind(*arguments)(y, logits, np.full(4, 2.0))) == pytest.approx(2 * whole, rel=1e-5)

    marked = rng.random(y.shape) < 0.6
    loss = kind.from_config(kind(*arguments, ignore_class=255).get_config())
    expected = float(kind(*arguments)(y[marked], logits[marked]))
    assert float(loss(np.where(marked, y, 255), logits)) == pytest.approx(expected, rel=1e-5)
    assert float(loss(np.full_like(y, 255), logits)) == 0


def test_labels_of_another_size_are_refused(rng):
    with pytest.raises(ValueError, match="a label for each pixel"):
        losses.MulticlassHKR()(np.zeros((2, 4, 3)), normal(rng, 2, 3, 4, 3))


def test_several_labels_have_the_mean_loss_of_each(rng):
    logits, y, model = normal(rng, 16, 3), rng.integers(2, size=(16, 3)), mlp(k_coef_lip=2)
    loss = losses.RadiusLoss.from_config(losses.RadiusLoss(0.5, multi_label=True).get_config())
    one = losses.RadiusLoss(0.5).for_model(mlp(1, k_coef_lip=2))
    expected = np.mean([one(y[:, j], logits[:, [j]]) for j in range(3)])
    assert float(loss.for_model(model)(y, logits)) == pytest.approx(expected, rel=1e-5)


def test_metrics_count_the_marked_pixels_under_a_loss_that_ignores_some(rng):
    x, y = normal(rng, 8, 4, 4, 1), rng.integers(2, size=(8, 4, 4))
    for outputs, loss in [
        (1, losses.HKR(ignore_class=255)),
        (2, losses.RadiusLoss(0.1, ignore_class=255)),
    ]:
        model = lip.models.unet((4, 4, 1), outputs, filters=4, stages=0)
        model.compile("adam", loss, metrics=["accuracy"])
        labels = np.where(x[..., 0] > 1, 255, y)
        expected = lip.certify(model, x, labels).accuracy
        assert model.evaluate(x, labels, verbose=0)[1] == pytest.approx(expected)
        model.fit(x, labels, verbose=0)
