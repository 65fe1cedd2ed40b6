"""Several trained models as one, whose probability of each token is the mean of theirs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from t2t.data_generators.reading.batching import input_cut
from t2t.errors import UserError
from t2t.features import Batch, Feature
from t2t.layers.module import Context, overrides
from t2t.models import abilities
from t2t.models.model import Model, is_classifier
from t2t.models.t2t_model import scored_mask
from t2t.search.base import Stepper
from t2t.search.options import DecodeOptions
from t2t.search.rules import Rule
from t2t.state import State, StateLayout


def ensemble_of(members: list[tuple[str, Model]]) -> "Ensemble":
    """Members are named by their run directories."""
    first_name, first = members[0]
    for name, member in members:
        if not (is_classifier(member) and isinstance(member, abilities.Classifies)):
            abilities.require(member, abilities.Steps, f"With {name}, an ensemble")
        if overrides(member, Model, "decode"):
            raise UserError(f"An ensemble would pass over the `decode` of the model in {name}.")
        if differing := [k for k, v in _traits(member).items() if _traits(first).get(k) != v]:
            raise UserError(
                f"The runs of an ensemble must agree, but {first_name} and {name} differ in "
                f"{differing[0]}."
            )
    return (_OfClassifiers if is_classifier(first) else _OfSteppers)([x for _, x in members])


class Ensemble(Model):
    """It decodes and scores, and does not train."""

    def __init__(self, members: list[Any]) -> None:
        super().__init__(members[0].hparams, members[0].features)
        self.members, self.input_stride = members, members[0].input_stride
        self.position_limit = min(filter(None, (x.position_limit for x in members)), default=0)
        self.frame_limit = min(filter(None, (x.frame_limit for x in members)), default=0)
        self.skips_padding = all(x.skips_padding for x in members)
        self.decode_defaults = members[0].decode_defaults
        self.inventory.packed = {}
        for index, member in enumerate(members):
            self.parameters.update(_prefixed(index, member.parameters))


class _OfClassifiers(Ensemble):
    def classify(self, batch: Batch, context: Context) -> tf.Tensor:
        return _log_mean([abilities.class_log_probs(x, batch, context) for x in self.members])


class _OfSteppers(Ensemble):
    def logits(self, batch: Batch, context: Context) -> tf.Tensor:
        return _log_mean([tf.nn.log_softmax(x.logits(batch, context)) for x in self.members])

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        return tf.reduce_sum(self.token_scores(batch, context), 1)

    def token_scores(self, batch: Batch, context: Context) -> tf.Tensor:
        each = tf.gather(self.logits(batch, context), batch["targets"].zero_padded, batch_dims=2)
        return tf.where(scored_mask(self, batch), each, 0.0)

    def search_rules(self, options: DecodeOptions) -> list[Rule]:
        """The first member's."""
        return list(self.members[0].search_rules(options))

    def stepper(self, batch: Batch, context: Context) -> Stepper:
        steps, memories, layouts, at_once = zip(
            *(x.stepper(batch, context) for x in self.members), strict=True
        )

        def step(ids: tf.Tensor, memories: Any, state: State) -> tuple[tf.Tensor, State]:
            log_probs = []
            values: dict[str, tf.Tensor] = {}
            for index, layout in enumerate(layouts):
                own = {x.path: state.values[f"{index}/{x.path}"] for x in layout.slots}
                logits, after = steps[index](ids, memories[index], State(state.position, own))
                log_probs.append(tf.nn.log_softmax(logits))
                values |= _prefixed(index, after.values)
            return _log_mean(log_probs), State(after.position, values)

        slots = [
            dataclasses.replace(slot, path=f"{index}/{slot.path}")
            for index, layout in enumerate(layouts)
            for slot in layout.slots
        ]
        return Stepper(step, memories, StateLayout(slots, context.dtype), all(at_once))


def _log_mean(log_probs: list[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_logsumexp(tf.stack(log_probs), 0) - math.log(len(log_probs))


def _prefixed(index: int, by_path: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{index}/{path}": value for path, value in by_path.items()}


def _traits(model: Model) -> dict[str, Any]:
    """All that decides which ids a text becomes, and how many may follow."""

    def form(feature: Feature | None) -> Any:
        return feature and ([dim.size for dim in feature.dims], feature.dtype, feature.audio)

    traits: dict[str, Any] = {}
    for name in "inputs", "targets":
        feature = model.features.get(name)
        traits[f"the form of the {name}"] = form(feature)
        vocabulary = feature.vocabulary if feature else None
        traits[f"the prefix of the {name}"] = feature and (feature.prefix, feature.parts)
        traits[f"the Unicode form of the {name}"] = feature and feature.normal_form
        traits[f"the vocabulary of the {name}"] = vocabulary and vocabulary.fingerprint
    return traits | {
        "the length that inputs are cut to": input_cut(model.hparams, model.features),
        "subsample_inputs": model.input_stride,
    }
