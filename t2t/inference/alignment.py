"""Forced alignment: when each word of a transcript is spoken, as CTM."""

import itertools
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from t2t.data_generators.media_files import media
from t2t.errors import UserError, excerpt
from t2t.features import batch_signature
from t2t.inference.predictor import Predictor
from t2t.models import decoding
from t2t.models.abilities import ScoresFrames, require
from t2t.models.prediction import traced
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)


class Aligner:
    """Takes lines of `path<TAB>transcript`. With a path alone, it aligns what the model hears."""

    def __init__(self, run: Predictor, options: DecodeOptions, source: str) -> None:
        model, inputs = require(run.model, ScoresFrames, "--align"), run.reader.given
        if not inputs.audio:
            raise UserError("--align needs a run on recordings.")
        self._reader, self._options, self._source = run.reader, options, source
        self._decoding, self._stride = run.decoding, model.input_stride
        self._vocabulary = model.vocabulary_of("targets")
        frames = model.input_stride / model.hparams.upsample_inputs
        self._seconds = frames * inputs.audio.hop / inputs.audio.sample_rate
        signature = batch_signature({name: model.features[name] for name in ("inputs", "targets")})
        self._align, _ = traced(model, options, model.align, [signature])
        self._paths: dict[str, str] = {}
        self._failures = self._too_long = 0

    def lines(self, lines: Sequence[str], start: int) -> list[str]:
        """A line for each word: the recording, channel 1, the start, the duration and the word."""
        paths, texts, examples, keys = [], [], [], []
        for number, line in enumerate(lines, start + 1):
            path, _, text = line.partition("\t")
            if line.strip() and (not path.strip() or "\t" in text.strip()):
                raise UserError(
                    f"{self._source}, line {number}: expected path<TAB>transcript, but found "
                    f"{excerpt(line)}."
                )
            if line.strip() and (example := self._reader.source(path, self._options)):
                paths.append(media.typed_path(path))
                texts.append(" ".join(text.split()))
                examples.append(example)
                keys.append(number - 1)
        fit = (self._decoding.fits(each, self._options) for each in examples)
        unheard = [index for index, fits in enumerate(fit) if fits and not texts[index]]
        asked = [examples[i] for i in unheard]
        heard = self._decoding.decode(asked, self._options, [keys[i] for i in unheard])
        for index, outputs in zip(unheard, heard, strict=True):
            texts[index] = " ".join(outputs[0].text.split())
        for example, text in zip(examples, texts, strict=True):
            example["targets"] = self._vocabulary.encode_with_eos(text)
        spans = self._spans(examples)
        return [
            line
            for i, (path, text) in enumerate(zip(paths, texts, strict=True))
            for line in self._ctm(path, text.split(), examples[i]["targets"][:-1], spans[i])
        ]

    def _spans(self, examples: list[dict]) -> dict[int, np.ndarray | str]:
        """For each, the first and the last frame of every token, or why it has none."""
        most = self._decoding.limit(self._options)
        found: dict[int, np.ndarray | str] = {
            index: "it is too long for the decode hparam max_input_size"
            for index, example in enumerate(examples)
            if max(map(len, example.values())) > most
        }
        self._too_long += len(found)
        fits = [index for index in range(len(examples)) if index not in found]
        for rows in decoding.batches(
            [examples[i] for i in fits], self._options.batch_size, self._stride
        ):
            path = self._align(self._decoding.batch([examples[fits[row]] for row in rows]))
            for row, labels, closes, score in zip(rows, *(x.numpy() for x in path), strict=True):
                ends = np.flatnonzero(closes)
                spans = np.stack([np.append(0, ends + 1)[:-1], ends], 1)[labels[ends] != 0]
                found[fits[row]] = (
                    spans if score > -math.inf else "it is too short for its transcript"
                )
        return found

    def _ctm(
        self, path: str, words: list[str], ids: list[int], spans: np.ndarray | str
    ) -> Iterator[str]:
        owners = np.array(list(self._words_of(ids)), int)
        if set(owners) - {-1} != set(range(len(words))):
            spans = "the vocabulary cannot tell its words apart"
        if isinstance(spans, str):
            _log.warning("%s is not aligned: %s.", path, spans)
            self._failures += 1
            return
        if self._vocabulary.unknown_id in ids:
            _log.warning("%s has tokens that are not in the vocabulary. Doubt their times.", path)
        name = re.sub(r"\s", "_", PurePath(path).stem)
        stem, copies = name, itertools.count(2)
        while self._paths.setdefault(name, path) != path:
            name = f"{stem}-{next(copies)}"
        if name != stem:
            _log.warning("%s is %s in the CTM, since %s came first.", path, name, self._paths[stem])
        for index, word in enumerate(words):
            first, last = spans[owners == index].min(), spans[owners == index].max()
            start, duration = first * self._seconds, (last + 1 - first) * self._seconds
            yield f"{name} 1 {start:.3f} {duration:.3f} {word}"

    def _words_of(self, ids: list[int]) -> Iterator[int]:
        """The index of each token's word, or -1 for a space."""
        for count in range(1, len(ids) + 1):
            text = self._vocabulary.decode(ids[:count])
            yield len(text.split()) - 1 if text[-1:].strip() else -1

    def warn(self) -> int:
        """Returns how many recordings were too long."""
        if self._failures:
            _log.warning("%d recording(s) could not be aligned.", self._failures)
        too_long, self._failures, self._too_long = self._too_long, 0, 0
        return too_long
