"""Several trained models as one, whose probability of each token is the mean of theirs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from t2t.data_generators.reading.batching import input_cut
from t2t.errors import UserError
from t2t.features import Batch, Feature
from t2t.layers.module import Context
from t2t.models.model import Model
from t2t.models.t2t_model import T2TModel, searched
from t2t.search.options import DecodeOptions
from t2t.search.task import Hypotheses, Request
from t2t.state import Slot, State


class Ensemble(Model):
    """It decodes and scores, and does not train. Members are named by their run directories."""

    def __init__(self, members: list[tuple[str, Model]]) -> None:
        (first_name, first), checked = members[0], []
        for name, member in members:
            if not isinstance(member, T2TModel) or type(member).decode is not T2TModel.decode:
                raise UserError(
                    f"An ensemble takes models that predict one token at a time, and {name} is a "
                    f"{type(member).__name__}."
                )
            if differing := [k for k, v in _traits(member).items() if _traits(first).get(k) != v]:
                raise UserError(
                    f"The runs of an ensemble must agree, but {first_name} and {name} differ in "
                    f"{differing[0]}."
                )
            checked.append(member)
        super().__init__(first.hparams, first.features)
        self.members, self.input_stride = checked, first.input_stride
        self.inventory.packed = {}
        for index, member in enumerate(self.members):
            self.parameters.update(_prefixed(index, member.parameters))

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        targets = batch["targets"]
        each = [
            tf.gather(
                tf.nn.log_softmax(x.logits(batch, context)), targets.zero_padded, batch_dims=2
            )
            for x in self.members
        ]
        return tf.reduce_sum(tf.where(targets.mask, _log_mean(each), 0.0), 1)

    def decode(
        self, batch: Batch, request: Request, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        steps, memories = zip(*(x._stepper(batch, context) for x in self.members), strict=True)

        def step(previous: tf.Tensor, memories: Any, state: State) -> tuple[tf.Tensor, State]:
            log_probs = []
            values: dict[str, tf.Tensor] = {}
            for index, member in enumerate(self.members):
                own = {path: state.values[f"{index}/{path}"] for path in member.inventory.slots}
                logits, after = steps[index](previous, memories[index], State(state.position, own))
                log_probs.append(tf.nn.log_softmax(logits))
                values |= _prefixed(index, after.values)
            return _log_mean(log_probs), State(state.position + 1, values)

        slots: list[Slot] = [
            dataclasses.replace(slot, path=path)
            for index, member in enumerate(self.members)
            for path, slot in _prefixed(index, member.inventory.slots).items()
        ]
        return searched(self, step, memories, slots, request, options, context)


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
        traits[f"the vocabulary of the {name}"] = vocabulary and vocabulary.fingerprint
    return traits | {
        "the length that inputs are cut to": input_cut(model.hparams, model.features),
        "subsample_inputs": model.input_stride,
    }
