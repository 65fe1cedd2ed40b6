"""How long an example may be for a model, what is cut from one that is longer, and who is told."""

import collections
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from t2t.data_generators.reading.batching import input_cut
from t2t.errors import UserError
from t2t.features import SCORED
from t2t.models.abilities import ScoresFrames, Steps
from t2t.models.model import Model, is_classifier, is_tagger
from t2t.search.options import RULES, WIDEST_BEAM, DecodeOptions

_log = logging.getLogger(__name__)

# However many positions a model has, a longer input must be asked for.
LONGEST_BY_DEFAULT = 8192
_MOST_NAMED = 20
_NOTES = {
    "refused": "%d input(s) exceed max_input_size, and got no output: %s. Raise that decode "
    "hparam, or set truncate=true.",
    "past_positions": "%d input(s) do not fit in the model's {positions:,} positions, and got no "
    "output: %s. Shorten them, or set truncate=true.",
    "long_targets": "%d target(s) exceed max_input_size tokens and scored nan: %s. That decode "
    "hparam raises it.",
    "targets_past_positions": "%d target(s) do not fit in the model's {positions:,} positions, "
    "and scored nan: %s.",
    "truncated": "%d input(s) were cut to max_input_size, as truncate allows: %s.",
    "cut_as_trained": "%d input(s) were cut to the length that training cut them to: %s.",
    "long_outputs": "%d output(s) were cut at the length limit: %s. The decode hparams "
    "extra_length and max_length raise it.",
    "unknown": "%d input(s) hold tokens that are not in the vocabulary: %s.",
}
_FAILURES = "refused", "past_positions", "long_targets", "targets_past_positions"

# The ids or values of each feature. For a language model, "targets" is the prompt when decoding.
# An empty one gets no result. None stands for one that was too long even to tokenize.
Example = Mapping[str, Any]


class Paragraph(dict[str, Any]):
    """An example that is decoded sentence by sentence. Its own inputs are theirs, end to end.

    Attributes:
        gaps: The whitespace before each sentence, and after the last.
    """

    def __init__(self, sentences: Sequence[Example | None], gaps: Sequence[str]) -> None:
        super().__init__(inputs=[x for each in sentences if each for x in each["inputs"]])
        self.sentences, self.gaps = sentences, gaps

    def gap(self, index: int, before: str) -> str:
        """Where the source had none, as Chinese has none, an output with spaces gets one."""
        needs_space = 0 < index < len(self.sentences) and before[-1:].isascii()
        return self.gaps[index] or " " * needs_space


def fitted(model: Model, options: DecodeOptions) -> DecodeOptions:
    """With the model's own defaults and limits. By default a list holds every class."""
    options, positions = options.under(model.decode_defaults), model.position_limit
    if not isinstance(model, Steps) or is_classifier(model):
        for name in (x for x in RULES if getattr(options, x) != options.declared[x].default):
            raise UserError(f"The decode hparam {name} is for models that write token by token.")
    _check_speech(model, options)
    changes = {"max_input_size": _input_size(model, options)}
    if positions:
        changes["max_total_length"] = min(options.max_total_length or positions, positions)
    is_list = options.return_beams and not options.temperature
    if "beam_size" in options.unset and is_list and is_classifier(model):
        changes["beam_size"] = min(model.vocab_dim("targets").size or 0, WIDEST_BEAM)
    return dataclasses.replace(options, **changes)  # type: ignore[arg-type]


def transcribes(model: Model) -> bool:
    """Whether it turns recordings into text."""
    inputs, targets = map(model.features.get, ("inputs", "targets"))
    is_text = targets and targets.is_sequence and targets.vocabulary and not targets.task
    return bool(inputs and inputs.audio and is_text and model.has_text_outputs)


def _check_speech(model: Model, options: DecodeOptions) -> None:
    is_speech, by_frames = transcribes(model), isinstance(model, ScoresFrames)
    is_whisper = is_speech and model.vocabulary_of("targets").kind == "whisper"
    for names, is_able, kind in (
        (("language", "task", "timestamps"), is_whisper, "Whisper"),
        (("lexicon", "hotwords"), is_speech and by_frames, "a CTC or HMM model of recordings"),
        (("ctc_weight",), is_speech and not by_frames, "a model of recordings with a decoder"),
        (("lm", "word_times"), is_speech, "a model of recordings"),
    ):
        for name in names * (not is_able):
            if getattr(options, name) != options.declared[name].default:
                raise UserError(f"The decode hparam {name} is for {kind}.")


def _room(model: Model) -> int:
    """A prompt must leave a position for the output."""
    return model.position_limit - ("inputs" not in model.features)


class Limits:
    """Bounds examples, and notes those that had trouble."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.trained_cut = input_cut(model.hparams, model.features)
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: dict[str, list[str]] = collections.defaultdict(list)
        self.name_of: Callable[[int], str] = lambda key: f"input {key}"

    def note(self, kind: str, key: int) -> None:
        self._counts[kind] += 1
        if len(self._names[kind]) < _MOST_NAMED:
            self._names[kind].append(self.name_of(key))

    def warn(self) -> int:
        """Reports the notes since the last report. Returns how many examples got no result."""
        for kind, count in self._counts.items():
            names = sorted(self._names[kind], key=lambda name: (len(name), name))
            message = _NOTES[kind].format(positions=self.model.position_limit)
            _log.warning(message, count, ", ".join(names) + ", ..." * (count > len(names)))
        failures = sum(self._counts[kind] for kind in _FAILURES)
        self._counts.clear()
        self._names.clear()
        return failures

    def limit(self, options: DecodeOptions) -> int:
        """The most tokens or frames that the model is given."""
        return _input_size(self.model, options) * self.model.input_stride

    def is_at_positions(self, options: DecodeOptions) -> bool:
        """Whether the limit is the model's own, which no decode hparam raises."""
        return _input_size(self.model, options) == _room(self.model)

    def cuts(self, options: DecodeOptions) -> bool:
        """Whether an input of any length is cut to fit, and not refused."""
        return options.truncate or 0 < self.trained_cut <= self.limit(options)

    def fits(self, example: Example | None, options: DecodeOptions) -> bool:
        """Whether it will be decoded, and not refused."""
        if isinstance(example, Paragraph):
            return all(self.fits(each, options) for each in example.sentences)
        if example is None or self.cuts(options):
            return example is not None
        sequences = (x for name, x in example.items() if self._is_sequence(name))
        return all(len(each) <= self.limit(options) for each in sequences)

    def bounded(self, example: Example | None, options: DecodeOptions, key: int) -> Example:
        """Empty if it is too long. A cut input keeps its start, and a cut prompt its end."""
        if example is None or not self.fits(example, options):
            self.note("past_positions" if self.is_at_positions(options) else "refused", key)
            return {}
        bounded, limit, notes = {}, self.limit(options), set()
        for name, ids in example.items():
            vocabulary = getattr(self.model.features.get(name), "vocabulary", None)
            if name == "inputs" and 0 < (cut := self.trained_cut) < len(ids):
                notes.add("cut_as_trained")
                ids = self._cut(name, ids, cut) if vocabulary else ids[:cut]
            if self._is_sequence(name) and len(ids) > limit:
                notes.add("truncated")
                ids = self._truncated(name, ids, limit, options)
            if vocabulary and vocabulary.unknown_id in np.ravel(ids):
                notes.add("unknown")
            bounded[name] = ids
        for kind in sorted(notes):
            self.note(kind, key)
        return bounded

    def _is_sequence(self, name: str) -> bool:
        feature = self.model.features.get(name)
        return bool(
            feature and feature.is_sequence and not (name == SCORED and is_tagger(self.model))
        )

    def _cut(self, name: str, ids: Any, length: int) -> Any:
        vocabulary = self.model.vocabulary_of(name)
        return (vocabulary.cut_pair if self.model.features[name].is_pair else vocabulary.cut)(
            ids, length
        )

    def _truncated(self, name: str, ids: Any, limit: int, options: DecodeOptions) -> Any:
        vocabulary = self.model.features[name].vocabulary
        if not vocabulary:
            return ids[:limit]
        if name != "targets":
            keeps_end = vocabulary.keeps_end or self.model.features[name].is_pair
            return self._cut(name, ids, limit) if keeps_end else [*ids[: limit - 1], ids[-1]]
        if total := (options := fitted(self.model, options)).max_total_length:
            limit = min(limit, total - min(options.output_limit(0), total // 2))
        first = [x for x, y in zip(vocabulary.prefix_ids, ids, strict=False) if x == y]
        return [*first, *ids[len(first) - limit :]]


def _input_size(model: Model, options: DecodeOptions) -> int:
    """By default an input may be as long as in training."""
    size, positions = options.max_input_size, model.position_limit
    if most := model.frame_limit // model.input_stride:
        return most if "max_input_size" in options.unset else min(size, most)
    if "max_input_size" in options.unset:
        trained = math.ceil(model.hparams.max_length / model.input_stride)
        size = max(size, trained, min(positions, LONGEST_BY_DEFAULT))
    return min(size, _room(model)) if positions else size
