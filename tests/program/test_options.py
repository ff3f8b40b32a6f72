"""A rule has considered every option of its layers, and refuses one that it has not."""

import inspect

import keras
import pytest
from keras import layers
from support import functional

import deel_style_lip as lip
from deel_style_lip.program import classes, rules


def subclasses(cls):
    return {kind for sub in cls.__subclasses__() for kind in {sub, *subclasses(sub)}}


STOCK = [(classes.stock_name(kind), kind) for kind in subclasses(keras.Operation)]
RULED = sorted(((name, kind) for name, kind in STOCK if name in rules.RULES), key=lambda p: p[0])


@pytest.mark.parametrize(("name", "kind"), RULED, ids=[name for name, _ in RULED])
def test_every_constructor_argument_is_considered(name, kind):
    """A parent's arguments count too, where they can be passed on and are not fixed on the way."""
    rule, arguments = rules.RULES[name], set()
    for ancestor in kind.__mro__:
        parameters = inspect.signature(ancestor.__init__).parameters.values()
        arguments |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if "__init__" in vars(ancestor) and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    arguments -= {"self", "rank", "pool_dimensions", "pool_mode"}  # which each class sets itself
    assert {
        a for a in arguments if not rule.understands(a) and a not in rule.defaults_only
    } == set()


def test_a_name_stands_for_one_class():
    assert len(RULED) == len(dict(RULED)) > 140


def test_an_option_of_a_later_keras_is_refused(monkeypatch):
    config = layers.Dense.get_config
    for value in (None, 2.0):
        monkeypatch.setattr(
            layers.Dense, "get_config", lambda self, v=value: {**config(self), "gain": v}
        )
        model = functional(layers.Dense(2, name="culprit"))
        if value is None:
            assert lip.lipschitz_bound(model).value > 0
    with pytest.raises(lip.UnboundedError, match="culprit.*option `gain=2.0`"):
        lip.lipschitz_bound(model)
