"""A model's program with its constants and its rounding: what every claim about it rests on."""

from typing import Any

import keras
import numpy as np

from deel_style_lip import backend
from deel_style_lip.certificates import comparison
from deel_style_lip.certificates.bounds import Constants, LipschitzBound
from deel_style_lip.certificates.rounding import Allowance
from deel_style_lip.data import batches
from deel_style_lip.program import classes, lowering
from deel_style_lip.program.stock_model import vanilla_export

_PREDICTING = {"predict", "predict_on_batch", "predict_step", "make_predict_function"}


class Proof:
    """Lowers a model, and runs the passes that need no data. Call `compare_once` before a claim.

    Args:
        model: a built model or layer.
        float32: whether a model that computes in 16 bits stands for its float32 export.

    Attributes:
        model, subject: what the claims are about, and its name.
    """

    def __init__(self, model: keras.Layer, float32: bool = False) -> None:
        self.program = lowering.lower(model)
        self.subject, self.model = repr(model.name), model
        if self.program.low_precision and not float32:
            raise ValueError(
                f"Layer {self.program.low_precision!r} computes in 16 bits, whose rounding no "
                "certificate covers. To certify the model's float32 export, which is what gets "
                "served, pass `lip.vanilla_export(model)` in its place, or `float32=True` to "
                "`certify` (--float32 in the command)."
            )
        if self.program.low_precision:
            self.subject, self.model = (
                f"the float32 export of {self.subject}",
                vanilla_export(model),
            )
        if self.program.masks:
            self.subject += ", while its padding stays as it is"
        if backend.tf32_possible():
            self.subject += " with TF32 off"
        # Keras keeps the compiled step when a setting changes, as after `Normalization.adapt`.
        if isinstance(model, keras.Model) and model.predict_function is not None:
            model.make_predict_function(force=True)
        self.constants = Constants(self.program)
        self.allowance = Allowance(self.program, self.constants)
        self._compared = False

    def compare_once(self, inputs: list[np.ndarray]) -> None:
        """Checks the program against the live model, unless that is done already."""
        if not self._compared:
            comparison.compare(self.model, self.program, self.allowance, inputs)
            self._compared = True

    def compare_on(self, samples: Any = None) -> None:
        """`compare_once` on a user's samples, or on random ones."""
        if samples is None:
            inputs = comparison.trial_inputs(self.program, self.model)
        else:
            sources = self.program.inputs
            pairs = zip([samples] if len(sources) == 1 else samples, sources, strict=True)
            firsts = [(next(batches.stream(x, None, v.shape, lambda _: 64)), v) for x, v in pairs]
            inputs = [batches.finite(batch.inputs, value.dtype, 0) for batch, value in firsts]
        self.compare_once(inputs)

    def check_predict(self) -> None:
        """Refuses a model whose `predict` may not be its `call`."""
        model = self.model
        if replaced := _PREDICTING & {*classes.overridden(model), *classes.patched(model)}:
            raise lowering.UnboundedError(
                f"Model {model.name!r} replaces `{replaced.pop()}`, so what it predicts is not "
                "known. Certify `keras.Model(model.inputs, model.outputs)`, and predict with that."
            )


def lipschitz_bound(model: keras.Layer, *, samples: Any = None) -> LipschitzBound:
    """Proves an upper bound on the L2 Lipschitz constant of a built model or layer.

    Each constant is computed in float64 from the weights in use, and rounded up. Several inputs,
    or several outputs, count as one vector.

    Args:
        model: what to bound.
        samples: a few inputs, on which the model must compute what its layers' rules say. By
            default they are random.

    Raises:
        UnboundedError: if no constant is proven for some layer; see `register_rule`.

    >>> inputs = keras.Input((3,))
    >>> round(lipschitz_bound(keras.Model(inputs, inputs + 2 * inputs)).value, 5)
    3.0
    """
    proof = Proof(model, float32=True)
    proof.compare_on(samples)
    return proof.constants.bound(proof.program)
