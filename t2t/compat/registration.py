"""Stands in for `tensor2tensor.utils.registry`."""

import functools
from collections.abc import Callable
from typing import Any

from t2t import registry
from t2t.compat import adapter, hparams_sets, problems  # noqa: F401 (it registers the old sets)
from t2t.compat.hparams import OldHParams
from t2t.data_generators.problem import Problem
from t2t.errors import UserError
from t2t.hparams import HParams
from t2t.models.model import Model

__all__ = [
    *("Modalities", "hparams", "problem", "register_hparams", "register_modality"),
    *("register_model", "register_problem", "register_ranged_hparams"),
]

_OF_MODELS = {
    "num_hidden_layers": 4,
    "dropout": 0.2,
    "layer_preprocess_sequence": "none",
    "layer_postprocess_sequence": "dan",
    "layer_prepostprocess_dropout": 0.1,
    "norm_type": "layer",
    "norm_epsilon": 1e-6,
    "max_relative_position": 0,
    "kernel_height": 3,
    "kernel_width": 1,
}


class Modalities:
    SYMBOL, CLASS_LABEL, IMAGE, AUDIO, REAL = "symbol", "class_label", "image", "audio", "real"


def _decorator(table: registry.Registry | None, convert: Callable[[Any, str], Any]) -> Callable:
    """It works bare or with a name, and returns what it was given."""

    def register(entry_or_name: Any = None, name: str | None = None) -> Any:
        if not callable(entry_or_name):
            return functools.partial(register, name=entry_or_name or name)
        name = name or problems.old_name(entry_or_name.__name__)
        if table:
            table.register(name)(convert(entry_or_name, name))
        return entry_or_name

    return register


def _problem(cls: Any, name: str) -> type[Problem]:
    if issubclass(cls, Problem):
        return cls
    cls.name = name
    return adapter.adapted(cls, name)


def _hparams(function: Callable[[], Any], name: str) -> Callable[[], Any]:
    @functools.wraps(function)
    def ours() -> Any:
        values = function()
        return values.plain() if isinstance(values, OldHParams) else values

    return ours


def _model(cls: Any, name: str) -> Any:
    if isinstance(cls, type) and issubclass(cls, Model):
        return cls

    def refuse(hparams: HParams, features: Any) -> None:
        raise UserError(
            f"The model {name} is written for TensorFlow 1, with variables from tf.variable_scope, "
            'and needs porting. See "Porting a model" in docs/tensor2tensor.md.'
        )

    functools.update_wrapper(refuse, cls, ("__module__",), ())
    refuse.__doc__ = "It needs porting."
    return refuse


register_problem = _decorator(registry.PROBLEMS, _problem)
register_hparams = _decorator(registry.HPARAMS, _hparams)
register_model = _decorator(registry.MODELS, _model)
register_ranged_hparams = _decorator(registry.RANGES, lambda function, name: function)
# Nothing in t2t can choose a modality, so one is only let through.
register_modality = _decorator(None, _model)


def problem(name: str) -> Any:
    found = registry.problem(name)
    return found._old if isinstance(found, adapter.Adapter) else found


def hparams(name: str) -> OldHParams:
    return OldHParams.of(registry.hparams(name))


def basic_params1() -> OldHParams:
    """Ours, with the names that we keep in the sets of models, at their old values."""
    values = hparams("basic_1")
    for name, value in _OF_MODELS.items():
        HParams.add_hparam(values, name, value)
    return values
