"""Forced alignment: when each word of a transcript is spoken, as CTM."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from t2t.data_generators.media_files import media
from t2t.errors import UserError, excerpt
from t2t.inference.predictor import Predictor
from t2t.models.abilities import ScoresFrames, require
from t2t.search.options import DecodeOptions
from t2t.speech.subtitles import Ctm
from t2t.speech.words import timed_words, word

_log = logging.getLogger(__name__)


class Aligner:
    """Takes lines of `path<TAB>transcript`. With a path alone, it aligns what the model hears."""

    def __init__(self, run: Predictor, options: DecodeOptions, source: str) -> None:
        model = require(run.model, ScoresFrames, "--align")
        if not run.reader.transcribes:
            raise UserError("--align needs a run on recordings.")
        self._reader, self._options, self._source = run.reader, options, source
        self._decoding: Any = run.decoding
        self._vocabulary, self._ctm = model.vocabulary_of("targets"), Ctm()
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
        fit = (self._fits(each) for each in examples)
        unheard = [index for index, fits in enumerate(fit) if fits and not texts[index]]
        asked = [examples[i] for i in unheard]
        heard = self._decoding.decode(asked, self._options, [keys[i] for i in unheard])
        for index, outputs in zip(unheard, heard, strict=True):
            texts[index] = " ".join(outputs[0].text.split())
        ids = [self._vocabulary.encode_with_eos(text) for text in texts]
        fits = [i for i, each in enumerate(examples) if self._fits({**each, "targets": ids[i]})]
        given = [examples[i] for i in fits], [ids[i] for i in fits], self._options.batch_size
        timed = dict(zip(fits, self._decoding.timer(self._options)(*given), strict=True))
        self._too_long += len(examples) - len(fits)
        return [
            line
            for i, (path, text) in enumerate(zip(paths, texts, strict=True))
            for line in self._lines(path, text.split(), ids[i][:-1], timed.get(i))
        ]

    def _fits(self, example: dict[str, Any]) -> bool:
        return bool(max(map(len, example.values())) <= self._decoding.limit(self._options))

    def _lines(self, path: str, words: list[str], ids: list[int], timed: Any) -> Iterator[str]:
        """A word is written as it was given, though the vocabulary may spell it otherwise."""
        spoken = [each for each in words if self._vocabulary.encode(each)]
        if timed is None:
            cause = "it is too long for the decode hparam max_input_size"
        elif timed.spans is None:
            cause = "it is too short for its transcript"
        else:
            found = timed_words(self._vocabulary, ids, timed.spans)
            counts = [len(self._words_in(each)) for each in spoken]
            cause = "the vocabulary cannot tell its words apart" * (sum(counts) != len(found))
        if cause:
            _log.warning("%s is not aligned: %s.", path, cause)
            self._failures += 1
            return
        if self._vocabulary.unknown_id in ids:
            _log.warning("%s has tokens that are not in the vocabulary. Doubt their times.", path)
        parts = zip(spoken, counts, itertools.accumulate(counts), strict=True)
        own = [word(x, found[end - n]["start"], found[end - 1]["end"]) for x, n, end in parts if n]
        yield from self._ctm.lines(path, own)

    def _words_in(self, text: str) -> list[Any]:
        ids = self._vocabulary.encode(text)
        return timed_words(self._vocabulary, ids, np.zeros([len(ids), 2]))

    def warn(self) -> int:
        """Returns how many recordings were too long."""
        if self._failures:
            _log.warning("%d recording(s) could not be aligned.", self._failures)
        too_long, self._failures, self._too_long = self._too_long, 0, 0
        return too_long
