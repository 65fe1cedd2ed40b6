"""Writes a model that started from a public checkpoint as a folder that Transformers loads."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from t2t.errors import UserError, import_extra
from t2t.models import declarations
from t2t.models.model import Model, is_tagger, task_of
from t2t.pretrained.families import CLASSIFIER, PROBLEM_TYPES, TAGGER, family_of
from t2t.pretrained.family import Config, Family
from t2t.pretrained.source import RECORD
from t2t.pretrained.tensors import WHOLE
from t2t.training.checkpoints import some

# They are of the checkpoint's own way to make a vector, which a classifier has no more.
_OF_VECTORS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"


def files_of(name: str, model: Model, public: Mapping[str, bytes]) -> dict[str, bytes]:
    """`name` is the model's registered one, and `public` the files that its run has kept."""
    if not public:
        raise UserError("--format=huggingface is for one run that goes back to --pretrained.")
    _check_same_form(name, model, json.loads(public[RECORD]))
    files = {file: data for file, data in public.items() if file != RECORD}
    stated = json.loads(files["config.json"])
    family = family_of(stated)[0]
    stated = {k: x for k, x in stated.items() if k != "torch_dtype"} | {"dtype": "float32"}
    if task := task_of(model):
        names = dict(enumerate(getattr(model.vocabulary_of("targets"), "tokens", ["LABEL_0"])))
        stated = {k: x for k, x in stated.items() if k not in ("num_labels", "problem_type")}
        stated |= {"problem_type": PROBLEM_TYPES[task]} if task in PROBLEM_TYPES else {}
        stated["architectures"] = [family.classes + (TAGGER if is_tagger(model) else CLASSIFIER)]
        stated |= {"id2label": names, "label2id": {name: index for index, name in names.items()}}
        files = {k: x for k, x in files.items() if k not in _OF_VECTORS and "/" not in k}
    elif family.kind == "encoder":
        stated["architectures"] = [f"{family.classes}Model"]
    tensors = _tensors(model, family, family_of(stated)[1])
    data = import_extra("safetensors.numpy", "pretrained").save(tensors, {"format": "pt"})
    return files | {"config.json": json.dumps(stated, indent=2).encode(), WHOLE: data}


def _check_same_form(name: str, model: Model, source: Mapping[str, Any]) -> None:
    """Its config.json must still describe it."""
    now, before = model.hparams.values(), source["hparams"]
    changed = [f"the model ({name})"] * (name != source["model"]) + [
        key
        for key in sorted(now.keys() & before.keys())
        if now[key] != before[key] and not key.startswith("lora_")
        if declarations.effect_of(key, {}) in ("weights", "size") or key == "input_window"
    ]
    for side in "inputs", "targets":
        old, new = source["features"].get(side), model.features.get(side)
        is_head = side == "targets" and name == "transformer_encoder"
        own = new and new.vocabulary and new.vocabulary.fingerprint
        if not is_head and own != (old and old["vocabulary"] and old["vocabulary"]["sha256"]):
            changed.append(f"the vocabulary of the {side}")
    if changed:
        raise UserError(
            f"Transformers has no such model: this differs from {source['pretrained']['name']} in "
            f"{some(changed)}."
        )


def _read(model: Model, path: str) -> np.ndarray:
    """There a regression's head gives the number itself."""
    value = model.parameters[path].read()
    if task_of(model) != "regression" or not path.startswith("head/"):
        return value
    scale: Any = model.vocabulary_of("targets")
    return (value * scale.deviation + scale.mean * path.endswith("bias")).astype(np.float32)


def _tensors(model: Model, family: Family, config: Config) -> dict[str, np.ndarray]:
    parts: dict[str, dict[int, np.ndarray]] = {}
    for path, weight in family.weights(model.parameters, config).items():
        value = weight.theirs(_read(model, path))
        # Transformers shares the tables only where its config ties them.
        is_tied = config["tie_word_embeddings"] and model.hparams.shared_embedding
        first = sorted(weight.names, key=lambda name: not name.startswith("shared"))[:1]
        for name in first if is_tied or weight.has_aliases else weight.names:
            stored = name[1:] if name.startswith("/") else family.prefix + name
            parts.setdefault(stored, {})[weight.third or 0] = value
    return {name: np.concatenate([x[i] for i in sorted(x)], -1) for name, x in parts.items()}
