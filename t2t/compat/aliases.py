"""What `tensor2tensor` and `tensorflow` mean to the modules of an old user directory.

Any name below `tensor2tensor` can be imported, since directories import much that they never use.
One that we lack is refused when it is called.
"""

import functools
import importlib
import logging
import types
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from t2t import ranges, registry
from t2t.compat import generator_utils, problems, registration, text_encoder, translate
from t2t.compat.hparams import OldHParams
from t2t.data_generators import text_problems
from t2t.data_generators.problem import DatasetSplit
from t2t.data_generators.vocabularies import old_vocabularies
from t2t.errors import UserError
from t2t.hparams import HParams

# In the order of their numbers, which `t2t-import --target_space_id` takes.
_SPACES = """GENERIC IMAGE_LABEL EN_CHR EN_TOK EN_BPE_TOK FR_CHR FR_TOK DE_CHR DE_TOK DE_BPE_TOK
    DIGIT_0 DIGIT_1 AUDIO_WAV AUDIO_SPECTRAL PARSE_CHR PARSE_TOK ZH_TOK ICE_CHAR ICE_TOK
    ICE_PARSE_TOK MK_TOK CS_TOK CS_CHR DNA REAL IMAGE PEPTIDE PY_TOK CPP_TOK STROKES
    PICKLED_PYTHON"""
_METRICS = {
    "ACC": "accuracy",
    "ACC_PER_SEQ": "accuracy_per_sequence",
    "APPROX_BLEU": "bleu",
    "EDIT_DISTANCE": "cer",
    "NEG_LOG_PERPLEXITY": "log_perplexity",
    "ROUGE_2_F": "rouge_2",
    "ROUGE_L_F": "rouge_l",
    "WORD_ERROR_RATE": "wer",
}
_BASE_SETS = {"basic_params1": registration.basic_params1}


class _Words:
    """Any attribute is its own name in lower case, unless another is given for it."""

    def __init__(self, given: dict[str, str]) -> None:
        self._given = given

    def __getattr__(self, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._given.get(name, name.lower())


def _public(module: types.ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _some(module: types.ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_MODULES: dict[str, dict[str, Any]] = {
    "data_generators.generator_utils": _public(generator_utils),
    "data_generators.problem": {
        "DatasetSplit": DatasetSplit,
        "Problem": problems.Problem,
        "SpaceID": types.SimpleNamespace(**{x: i for i, x in enumerate(_SPACES.split())}),
    },
    "data_generators.text_encoder": _public(text_encoder),
    "data_generators.text_problems": _some(text_problems, "text2text_txt_iterator")
    | _some(
        problems,
        """Text2ClassProblem Text2SelfProblem Text2TextProblem VocabType text2self_txt_iterator
        text2text_generate_encoded text2text_txt_tab_iterator txt_line_iterator""",
    ),
    "data_generators.tokenizer": {
        "encode": old_vocabularies.split_words,
        "decode": old_vocabularies.join_words,
    },
    "data_generators.translate": _some(translate, "TranslateProblem compile_data"),
    "layers.common_hparams": {"RangedHParams": ranges.RangedHParams},
    "models.transformer": {"transformer_base_range": ranges.transformer_base_range},
    "layers.modalities": {
        "ModalityType": _Words({}),
        "ClassLabelModality": "class_label",
        "SymbolModality": "symbol",
    },
    "problems": {"problem": registration.problem},
    "utils.hparam": {"HParams": OldHParams},
    "utils.metrics": {"Metrics": _Words(_METRICS)},
    "utils.registry": _public(registration),
}


class _Old(type):
    """A class for each dotted name, since the name may be used as a module or as a base class."""

    def __getattr__(cls, name: str) -> Any:
        path = vars(cls).get("_path")  # A user's subclass has none.
        if path is not None and name == "__all__":
            return [*_MODULES.get(path, ()), *_sets_in(path)]
        if path is None or name.startswith("__"):
            raise AttributeError(name)
        if name in _MODULES.get(path, ()):
            return _MODULES[path][name]
        if path.startswith("data_generators.translate_") and (base := translate.built_in(name)):
            return base
        if name in _sets_in(path):
            return _BASE_SETS.get(name) or functools.partial(registration.hparams, name)
        return _old(f"{path}.{name}".lstrip("."))

    def __call__(cls, *arguments: Any, **options: Any) -> NoReturn:
        path = cls._path
        raise UserError(f"t2t has nothing like tensor2tensor.{path}. See docs/tensor2tensor.md.")

    def __repr__(cls) -> str:
        return cls.__name__


def _sets_in(path: str) -> list[str]:
    if not path.startswith(("models.", "layers.common_hparams")):
        return []
    sets = registry.HPARAMS.entries()
    return [*_BASE_SETS, *(name for name, entry in sets.items() if registry.is_built_in(entry))]


@functools.cache
def _old(path: str) -> type:
    return _Old(
        path.rpartition(".")[2] or "tensor2tensor", (), {"_path": path, "__module__": __name__}
    )


class _Overlay:
    """Has the given attributes, and then those of each module in turn."""

    def __init__(self, *modules: Any, **given: Any) -> None:
        vars(self).update(given, _modules=modules)

    def __getattr__(self, name: str) -> Any:
        return getattr(next((x for x in self._modules if hasattr(x, name)), self._modules[0]), name)


def _logging() -> _Overlay:
    """TensorFlow's own log is silenced, so messages go to ours."""
    log = logging.getLogger("t2t.usr")
    methods: dict[str, Callable[..., None]] = {
        name: getattr(log, name) for name in ("debug", "info", "warning", "error")
    }
    methods |= {"warn": log.warning, "fatal": log.critical, "set_verbosity": lambda level: None}
    return _Overlay(tf.compat.v1.logging, **methods)


_V1 = _Overlay(tf.compat.v1, logging=_logging())
_TENSORFLOW = _Overlay(
    tf,
    _V1,
    compat=_Overlay(tf.compat, v1=_V1),
    contrib=_Overlay(_old("contrib"), training=_Overlay(_old("contrib.training"), HParams=HParams)),
)


def resolve(name: str) -> Any:
    """What stands for a module, or None for an ordinary one."""
    top, *rest = name.split(".")
    if top == "tensor2tensor":
        return functools.reduce(getattr, rest, _old(""))
    if name in ("tensorflow", "tensorflow.compat", "tensorflow.compat.v1"):
        return functools.reduce(getattr, rest, _TENSORFLOW)
    return importlib.import_module(name) if top == "tensorflow" else None
