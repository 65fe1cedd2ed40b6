"""Finds words in the frame scores of a CTC or HMM model, with Flashlight's lexicon decoder."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t2t.data_generators import text_files
from t2t.data_generators.vocabularies.lexicons import SoundVocabulary, read_lexicon
from t2t.errors import UserError, excerpt
from t2t.layers import topologies
from t2t.models.one_pass import Output
from t2t.search.options import DecodeOptions
from t2t.speech import language_models, timing, words
from t2t.speech.language_models import Arpa, library

_NEVER = -1e9
_LEAST_BEAM, _TOKENS_A_FRAME, _BEAM_NATS = 64, 128, 60


def has_language_model(model: Any, options: DecodeOptions) -> bool:
    return options.lm.lower() != "none" and bool(options.lm or model.features["targets"].arpa)


class LexiconSearch:
    """With no lexicon, the words are the language model's and a vocabulary of sounds' own."""

    def __init__(self, model: Any, options: DecodeOptions, heard: Iterable[str] = ()) -> None:
        """With neither, its words are the hotwords and those `heard`."""
        if not isinstance(topology := model.topology, topologies.Ctc | topologies.Hmm):
            raise UserError("lexicon, lm and hotwords are for neither transducers nor segments.")
        self._vocabulary = vocabulary = model.vocabulary_of("targets")
        self._states, self._classes = getattr(topology, "states", 0), topology.classes.size or 0
        self._seconds = timing.seconds_an_output(model)
        gap = set(vocabulary.encode("a a")) - {*vocabulary.encode("a"), vocabulary.unknown_id}
        self._space = [*gap] if vocabulary.unit in ("characters", "bytes") else []
        if isinstance(vocabulary, SoundVocabulary):
            self._space, heard = [vocabulary.boundary_id], vocabulary.ways
        arpa = self._arpa(model, options) if has_language_model(model, options) else None
        spellings = self._spellings(options, [*(arpa.words if arpa else ()), *heard])
        given = [each for text in options.hotwords for each in text.split()]
        hot = {self._hotword(each, spellings) for each in given}
        self._words = [*spellings]
        if arpa and options.lexicon and not spellings.keys() & arpa.words:
            raise UserError(f"The language model has no word of {options.lexicon}. Case counts.")
        self._lm = arpa.over(self._words) if arpa else library().ZeroLM()
        self._weight = options.lm_weight * math.log(10)
        if hot:
            places = {index for index, each in enumerate(self._words) if each in hot}
            boost = options.lm_weight, places, options.hotword_weight
            self._lm, self._weight = language_models.with_hotwords(self._lm, *boost), 1.0
        self._trie, start = library().Trie(self._never + 1, self._silence), self._lm.start(False)
        for index, ways in enumerate(spellings.values()):
            score = self._lm.score(start, index)[1]
            for columns in {each for ids in ways for each in self._columns(ids)}:
                self._trie.insert(columns, index, score)
        self._trie.smear(library().SmearingMode.MAX)

    def _arpa(self, model: Any, options: DecodeOptions) -> Arpa:
        if not options.lm:
            return Arpa(model.features["targets"].arpa.splitlines(), "The run's language model")
        if (path := Path(options.lm).expanduser()).is_dir():
            raise UserError(f"For a CTC or HMM model, lm is an ARPA file, unlike {path}.")
        return Arpa(text_files.read_lines(path), options.lm)

    def _spellings(self, options: DecodeOptions, others: Iterable[str]) -> dict[str, set[tuple]]:
        if not options.lexicon:
            found = {word: ways for word in others if (ways := self._spelled(word))}
            if options.lm.lower() not in ("", "none") and not found:
                raise UserError(f"The model can spell no word of {options.lm}. Give a lexicon.")
            return found
        found = {}
        for word, tokens, place in read_lexicon(options.lexicon):
            if not (ways := self._listed(tokens) if tokens else self._spelled(word)):
                raise UserError(
                    f"{place}: the model cannot spell {excerpt(' '.join(tokens) or word)}."
                )
            found.setdefault(word, set()).update(ways)
        if not found:
            raise UserError(f"The lexicon {options.lexicon} has no words.")
        return found

    def _hotword(self, word: str, spellings: dict[str, set[tuple]]) -> str:
        """In the case that the model writes. It joins the lexicon."""
        for each in (x for x in (word, word.upper(), word.lower()) if x in spellings):
            return each
        if not (ways := self._spelled(word)):
            raise UserError(f"The model has no tokens for the hotword {excerpt(word)}.")
        spellings[written := self._vocabulary.decode(min(ways)).strip()] = ways
        return written

    def _listed(self, tokens: list[str]) -> set[tuple]:
        if isinstance(vocabulary := self._vocabulary, SoundVocabulary):
            ids = tuple(map(vocabulary.ids.get, tokens))
            return set() if None in ids else {(*ids, *self._space)}
        is_spaced = vocabulary.unit == "words"
        return self._spelled(" ".join(tokens) if is_spaced else "".join(tokens).strip("|\u2581"))

    def _spelled(self, text: str) -> set[tuple]:
        """Parts of words may differ at the start of a text and after a space."""
        if isinstance(vocabulary := self._vocabulary, SoundVocabulary):
            return {(*ids, *self._space) for ids in vocabulary.ways_of(text)}
        for each in text, text.upper(), text.lower():
            if (ids := vocabulary.encode(each)) and vocabulary.unknown_id not in ids:
                has_two = vocabulary.unit == "parts of words"
                later = vocabulary.encode_rest(f" {each}") if has_two else ids
                return {(*ids, *self._space), (*later, *self._space)}
        return set()

    # The decoder lets each token of a word repeat but the last. For an HMM there is therefore a
    # copy of each class, with which a word ends, and under CTC repeats are merged beforehand. The
    # last column is never chosen, and stands for the blank or the silence that a model lacks.

    @property
    def _never(self) -> int:
        return self._classes * (2 if self._states else 1)

    @property
    def _silence(self) -> int:
        return 0 if self._states else [*self._space, self._never][0]

    def _columns(self, ids: Sequence[int]) -> Iterator[tuple[int, ...]]:
        if not self._states:
            yield tuple(ids)
            return
        states = (each * self._states + k for each in ids for k in range(self._states))
        *body, last = (each for each, _ in itertools.groupby(states))
        yield from ((*body, *[last] * loops, last + self._classes) for loops in (0, 1))

    def _emissions(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also the frame that each row starts at, and the end. Last come rows for a free space."""
        best, count = scores.argmax(1), self._states or 1
        is_new = (best != np.append(0, best[:-1])) | (best == 0) | bool(self._states)
        starts = np.flatnonzero(is_new)
        ending = np.full([count * len(self._space), self._classes], _NEVER)
        ending[:, [0, *(each * count + k for each in self._space for k in range(count))]] = 0
        rows = np.concatenate([np.add.reduceat(scores, starts), ending])
        columns = [*[rows] * (self._never // self._classes), np.full([len(rows), 1], _NEVER)]
        edges = np.append(starts, [len(scores)] * (len(ending) + 1))
        return np.ascontiguousarray(np.concatenate(columns, 1), np.float32), edges

    def __call__(self, scores: np.ndarray, options: DecodeOptions) -> list[Output]:
        """For [frames, classes]. A score is that of the frames, the language model and hotwords."""
        emissions, edges = self._emissions(scores)
        settings = library().LexiconDecoderOptions(
            beam_size=max(_LEAST_BEAM, options.beam_size),
            beam_size_token=_TOKENS_A_FRAME,
            beam_threshold=_BEAM_NATS + abs(options.hotword_weight),
            lm_weight=self._weight,
            word_score=-options.insertion_penalty,
            unk_score=-math.inf,
            sil_score=0,
            log_add=True,
            criterion_type=library().CriterionType.CTC,
        )
        special = self._silence, self._never if self._states else 0, -1
        decoder = library().LexiconDecoder(settings, self._trie, self._lm, *special, [], False)
        results = decoder.decode(emissions.ctypes.data, *emissions.shape)
        found: dict[str, Output] = {}
        for each in sorted(results, key=lambda result: -result.score):
            output = self._output(each, edges)
            found.setdefault(output.text, output)
            if len(found) == (options.beam_size if options.return_beams else 1):
                break
        return [*found.values()]

    def _output(self, result: Any, edges: np.ndarray) -> Output:
        """The decoder's path has one more row at each end, and a word stands at its last row."""
        columns, indices = np.array(result.tokens[1:-1]), np.array(result.words[1:-1])
        labels = np.where(columns < self._never, columns % self._classes // (self._states or 1), 0)
        is_spoken, found, start = ~np.isin(labels, [0, *self._space]), [], 0
        for last in np.flatnonzero(indices >= 0):
            rows = [*(start + np.flatnonzero(is_spoken[start : last + 1]))] or [last]
            span = edges[[rows[0], rows[-1] + 1]] * self._seconds
            found.append(words.word(self._words[indices[last]], *span))
            start = int(last) + 1
        text = words.joined(each["word"] for each in found)
        ids = [int(label) for label, _ in itertools.groupby(labels[:start]) if label]
        return Output(ids, float(result.score), text, False, notes={"words": found})
