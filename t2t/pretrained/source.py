"""A public checkpoint, read as if it were one of ours. It comes in by a warm start's door."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from t2t import registry
from t2t.data_generators.labelled import label_feature
from t2t.data_generators.text_problems import text_feature
from t2t.data_generators.vocabularies import ClassLabels
from t2t.data_generators.vocabularies.targets import LabelSets, Scale
from t2t.distribute.layouts import Layout
from t2t.distribute.planning import Plan
from t2t.errors import UserError
from t2t.features import Vocabulary
from t2t.models.model import build_model
from t2t.pretrained import generation, sentence_vectors, speech_features, tokenizing
from t2t.pretrained.families import CLASSIFIER, PROBLEM_TYPES, TAGGER, family_of
from t2t.pretrained.family import Config, Family, Weight, unsupported
from t2t.pretrained.hub import Files
from t2t.pretrained.tensors import Tensors
from t2t.training.checkpoints import WEIGHTS, Checkpoint, describe_model, some

# A run keeps the checkpoint's small files in this folder, with one that says what they were.
FOLDER, RECORD = "pretrained", "t2t.json"
HPARAMS_SET = "transformer_base"
_PROBLEMS = {"seq2seq": "text2text_files", "language model": "text2self_files"}
_SPEECH = {"speech to text": speech_features.of_whisper, "ctc": speech_features.of_wav2vec2}
_PROBLEMS |= dict.fromkeys(_SPEECH, "speech_files")
_MODELS = {"encoder": "transformer_encoder", "ctc": "transformer_ctc"}
_DEEPEST, _LONGEST_IN_TRAINING = 1024, 1024
# What no family has, unless its own table says so.
_PLAIN = {
    "use_target_space_embedding": False,
    "multiply_embedding_mode": "none",
    **dict.fromkeys(("layer_prepostprocess_dropout", "attention_dropout", "relu_dropout"), 0.0),
}
_FINE_TUNING = {
    "batch_size": 1024,
    "length_bucket_step": 1.2,
    "label_smoothing": 0.0,
    "clip_grad_norm": 1.0,
    "optimizer": "adamw",
    "optimizer_adam_beta2": 0.999,
    "optimizer_adam_epsilon": 1e-8,
    "learning_rate_schedule": "constant*linear_warmup",
    "learning_rate_warmup_steps": 20,
    "cut_class_inputs": False,  # Until it is fine-tuned, it was trained with no cut that we know.
}


class Pretrained(Checkpoint):
    """All is checked when it is opened, and each weight is read when it is asked for.

    Attributes:
        settings: Those of an Experiment that fine-tunes it.
    """

    def __init__(self, name: str) -> None:
        self.files = Files(name)
        self.path, self.step = Path(str(self.files)), 0
        try:
            self._open(*family_of(self.files.json("config.json")))
        except UserError as error:
            is_named = self.files.name in str(error)
            raise error if is_named else UserError(f"{self.files.name}: {error}") from None
        except (TypeError, LookupError, AttributeError, ArithmeticError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"The settings of {self.files.name} are malformed ({cause}).") from None

    def _open(self, family: Family, config: Config) -> None:
        values: dict[str, Any] = _PLAIN | _FINE_TUNING | family.hparams(config)
        if max(x for key, x in values.items() if key.endswith("_layers")) > _DEEPEST:
            raise UserError(f"it has over {_DEEPEST:,} layers.")
        values["learning_rate_constant"] = family.rate
        longest = min(values.get("max_positions") or 2**31, _LONGEST_IN_TRAINING)
        values.setdefault("max_length", longest)
        values |= self._read_features(family, config, values.get("max_positions", 0))
        self._tensors = Tensors(self.files, family.prefix)
        hparams_set = "transformer_ctc_speech" if family.kind == "ctc" else HPARAMS_SET
        hparams = registry.hparams(hparams_set)
        hparams.inherit_values(values | self._sharing(family, config))
        name = _MODELS.get(family.kind, "transformer")
        outline = build_model(name, hparams, self.features, placement=Plan(Layout({}, {})))
        self._shapes = {path: each.shape for path, each in outline.parameters.items()}
        self._weights = family.weights(self._shapes, config)
        self._check_weights(family)
        record = {"name": self.files.name, "revision": self.files.revision}
        self.state = {"step": 0, "pretrained": record, **describe_model(name, outline)}
        has_tags = "targets" in self.features and self.features["targets"].task == "tags"
        problem = _PROBLEMS.get(family.kind, "text2tags_files" if has_tags else "text2class_files")
        self.settings = {"model": name, "hparams_set": hparams_set, "problem": problem}

    def _read_features(self, family: Family, config: Config, positions: int) -> dict[str, Any]:
        """Returns the hparams that say how it predicts."""
        if family.kind in _SPEECH:
            self.features, hparams = _SPEECH[family.kind](self.files, config)
            return hparams
        file = "generation_config.json"
        own = {} if family.kind == "encoder" else self.files.json(file)
        ids = {k: x for k, x in config.items() if k.endswith("token_id") and "forced" not in k}
        settings = ids | {k: x for k, x in own.items() if x is not None} if own else config
        vocabularies = tokenizing.vocabularies(self.files, family, config, settings)
        self.features = {
            name: dataclasses.replace(text_feature(name, x), whitespace=("line_breaks", "margins"))
            for name, x in vocabularies.items()
        }
        if family.kind != "encoder":
            chats = getattr(vocabularies["targets"], "has_chat_template", False)
            how = file if own else "config.json", family.kind == "language model", chats
            return {"default_decode_hparams": generation.decode_hparams(settings, *how)}
        if not (architecture := config["architectures"][0]).endswith((CLASSIFIER, TAGGER)):
            return sentence_vectors.hparams(self.files, positions)
        self.features["targets"] = targets = label_feature(_labels(config))
        if architecture.endswith(TAGGER):
            if targets.task != "single":
                raise unsupported("problem_type", config["problem_type"])
            self.features["targets"] = dataclasses.replace(
                targets, dims=self.features["inputs"].dims
            )
        return {}

    def _sharing(self, family: Family, config: Config) -> dict[str, bool]:
        """Tables are one where the config ties them, and the file has no two that differ."""
        if family.kind in ("encoder", "ctc"):
            return {"shared_embedding_and_softmax_weights": False}
        stored = {
            layer: name
            for layer in ("head", "shared", "input_embedding", "embedding")
            if (name := f"{family.layers.get(layer)}.weight".lstrip("/")) in self._tensors.names
        }
        usual = stored.get("shared") or next(reversed(stored.values()), "")
        read, written, head = (
            stored.get(x, usual) for x in ("input_embedding", "embedding", "head")
        )
        is_shared = self._tensors.are_equal(read, written)
        is_shared &= config.get("share_encoder_decoder_embeddings", True)
        is_tied = config["tie_word_embeddings"] and self._tensors.are_equal(written, head)
        sides = {x.vocabulary.meaning for x in self.features.values() if x.vocabulary}
        if is_tied and not is_shared and family.kind == "seq2seq" and len(sides) == 1:
            raise UserError("its encoder's and decoder's embeddings differ, though they are tied.")
        return {"shared_embedding": is_shared, "shared_embedding_and_softmax_weights": is_tied}

    def _stored(self, weight: Weight) -> list[str]:
        return [x.lstrip("/") for x in weight.names if x.lstrip("/") in self._tensors.names]

    def _check_weights(self, family: Family) -> None:
        weights = self._weights.values()
        lacking = {x.names[0].lstrip("/") for x in weights if not (self._stored(x) or x.made)}
        if lacking:
            raise UserError(f"it lacks the weight {some(sorted(lacking))}.")
        spare = self._tensors.names - {name for x in weights for name in self._stored(x)}
        is_idle = re.compile(rf"{family.spare}|.*\.(position|token_type)_ids")
        if unknown := sorted(name for name in spare if not is_idle.fullmatch(name)):
            raise UserError(f"it has the weight {some(unknown)}, which t2t has no place for.")
        for path, weight in self._weights.items():
            wanted = weight.their_shape(self._shapes[path])
            for name in self._stored(weight)[:1]:
                if (shape := self._tensors.shape(name)) != wanted:
                    raise UserError(f"{name} has shape {shape}, but config.json implies {wanted}.")

    @property
    def identity(self) -> str:
        return self.files.revision or "a folder"

    def paths(self, group: str = WEIGHTS) -> list[str]:
        return list(self._weights) if group == WEIGHTS else []

    def read(self, path: str, group: str = WEIGHTS) -> np.ndarray:
        weight = self._weights[path]
        if (names := self._stored(weight)) or not weight.made:
            return weight.ours(self._tensors.read(names[0]))
        return weight.made(self._shapes[path]).astype(np.float32)

    def kept_files(self) -> dict[str, bytes]:
        """What a run keeps, so that it can be written in the same form again."""
        return self.files.kept | {RECORD: json.dumps(self.state, indent=2).encode()}


def _labels(config: Config) -> Vocabulary:
    """One output with no `problem_type` may be a number or the logit of a yes."""
    names = {int(index): name for index, name in (config.get("id2label") or {}).items()}
    count, kind = len(names) or config.get("num_labels", 2), config.get("problem_type")
    if kind == PROBLEM_TYPES["regression"] and count == 1:
        return Scale(0, 1)
    if kind == PROBLEM_TYPES["regression"] or not 2 <= count <= 2**20:
        raise unsupported("id2label", config.get("id2label"))
    labels = [str(names[i]) if names else f"LABEL_{i}" for i in range(count)]
    return LabelSets(labels) if kind == PROBLEM_TYPES["multi"] else ClassLabels(labels)
