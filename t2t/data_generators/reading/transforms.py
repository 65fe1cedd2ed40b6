"""Changes examples as they are read: noise for pretraining, and dropout of subword merges.

All chance comes from the seed of a round and an example's place in it, so resuming is exact.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from t2t.data_generators.reading.corpus import Corpus
from t2t.data_generators.subwords import SubwordVocabulary
from t2t.errors import UserError
from t2t.features import SCORED, SEGMENTS
from t2t.hparams import HParams

Ids = list[int]

_TOGETHER = 256
# Of the tokens that BERT hides, these shares become the mask or any token. The rest stay.
_MASKED, _REPLACED = 0.8, 0.1


@dataclasses.dataclass(frozen=True)
class Transforms:
    """The corpus says which noise there is. It is false where it changes nothing.

    Attributes:
        density: The share of tokens that noise hides.
        span_length: The mean length of a hidden span.
        dropout: The chance of each merge of subwords to be left out.
        longest: Dropout leaves a text as it is that it would make longer than this.
    """

    corpus: Corpus
    density: float = 0.0
    span_length: float = 1.0
    dropout: float = 0.0
    longest: int = 0

    @classmethod
    def from_hparams(cls, hparams: HParams, corpus: Corpus, longest: int = 0) -> "Transforms":
        """Only training gives `longest`, and has dropout."""
        own, dropout = cls(corpus), hparams.subword_dropout if longest else 0.0
        if hparams.noise != "none":
            if not own._vocabulary.mask_ids:
                raise UserError("noise needs a vocabulary with a mask, such as BERT's or T5's.")
            own = cls(corpus, hparams.noise_density)
        if corpus.noise == "span_corruption":
            if own.density > 0.5:
                raise UserError("With span_corruption, noise_density is at most 0.5.")
            own = cls(corpus, own.density, hparams.noise_span_length)
        if dropout and not own._merges:
            raise UserError("subword_dropout needs a vocabulary of subwords that t2t built.")
        if dropout and corpus.features.keys() & {SEGMENTS, SCORED}:
            raise UserError(
                "subword_dropout is not for tags, masked tokens or packed rows. A language model "
                "can have packed_length = None."
            )
        return dataclasses.replace(own, dropout=dropout, longest=longest)

    def __bool__(self) -> bool:
        return bool(self.corpus.noise or self.dropout)

    def __call__(self, serialized: tf.data.Dataset, seed: Any) -> tf.data.Dataset:
        @tf.autograph.experimental.do_not_convert
        def change(index: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
            changed = tf.numpy_function(self._records, [seed, index, chunk], tf.string, False)
            return tf.ensure_shape(changed, [None])

        return serialized.batch(_TOGETHER).enumerate().map(change).unbatch() if self else serialized

    def _records(self, seed: int, index: int, chunk: Sequence[bytes]) -> np.ndarray:
        chance, changed = random.Random(f"{seed} {index}"), []
        for example in map(tf.train.Example.FromString, chunk):
            fields, values = example.features.feature, {}
            if self.corpus.noise:
                noise = self._masked if self.corpus.noise == "masked_tokens" else self._corrupted
                values = noise(list(fields["targets"].int64_list.value), chance)
            for name, merges in self._merges.items() if self.dropout else ():
                ids = values.get(name) or fields[name].int64_list.value
                sampled = [x for each in ids for x in self._pieces(each, merges, chance)]
                values[name] = sampled if len(sampled) <= self.longest else list(ids)
            for name, ids in values.items():
                fields[name].int64_list.value[:] = ids
            changed.append(example.SerializeToString(deterministic=True))
        return np.array(changed, object)

    @property
    def _vocabulary(self) -> Any:
        return self.corpus.features["targets"].vocabulary

    @functools.cached_property
    def _masks(self) -> Sequence[int]:
        return list(self._vocabulary.mask_ids)

    def _own_places(self, ids: Ids) -> list[int]:
        """Those of the text itself, and not of its ends or its template."""
        special = {*self._vocabulary.end_ids, *self._vocabulary.prefix_ids}
        return [place for place, each in enumerate(ids) if each not in special]

    def _masked(self, ids: Ids, chance: random.Random) -> dict[str, Ids]:
        """As BERT (Devlin et al., 2019). The loss counts only the hidden tokens."""
        places, inputs, scored = self._own_places(ids), list(ids), [0] * len(ids)
        count = min(max(round(self.density * len(places)), 1), len(places))
        for place in chance.sample(places, count):
            scored[place], draw = 1, chance.random()
            if draw < _MASKED:
                inputs[place] = self._masks[0]
            elif draw < _MASKED + _REPLACED:
                other = chance.randrange(self._vocabulary.vocab_size)
                inputs[place] = other if self._own_places([other]) else self._masks[0]
        return {"inputs": inputs, "targets": ids, SCORED: scored}

    def _corrupted(self, ids: Ids, chance: random.Random) -> dict[str, Ids]:
        """As T5 (Raffel et al., 2020). A mask stands for each span, and leads it in the targets."""
        start, end = list(self._vocabulary.prefix_ids), [self._vocabulary.eos_id]
        text = [ids[place] for place in self._own_places(ids)][: len(ids) - len(start) - 1]
        if len(text) < 2:
            return {"inputs": start + text + end, "targets": end}
        hidden = min(max(round(self.density * len(text)), 1), len(text) // 2)
        spans = max(round(hidden / self.span_length), 1)
        # The first and the last of what is kept may be empty, so a span can be at either end.
        kept = _lengths(len(text) - hidden + 2, spans + 1, chance)
        kept[0] -= 1
        inputs, targets, tokens = list(start), list(start), iter(text)
        for index, length in enumerate(_lengths(hidden, spans, chance)):
            mask = self._masks[index % len(self._masks)]
            inputs += [*itertools.islice(tokens, kept[index]), mask]
            targets += [mask, *itertools.islice(tokens, length)]
        return {"inputs": [*inputs, *tokens, *end], "targets": targets + end}

    @functools.cached_property
    def _merges(self) -> dict[str, dict[int, tuple[int, int]]]:
        """By the name that a feature is stored under."""
        return {
            self.corpus.stored_name(name): _merges_of(feature.vocabulary)
            for name, feature in self.corpus.features.items()
            if isinstance(feature.vocabulary, SubwordVocabulary) and not feature.has_sentences
        }

    def _pieces(self, token: int, merges: dict[int, tuple[int, int]], chance: random.Random) -> Ids:
        """After Provilkov et al. (2020). A merge that is left out undoes those that build on it."""
        if token not in merges:
            return [token]
        left, right = merges[token]
        pieces = self._pieces(left, merges, chance) + self._pieces(right, merges, chance)
        return [token] if len(pieces) == 2 and chance.random() >= self.dropout else pieces


def _lengths(total: int, count: int, chance: random.Random) -> list[int]:
    """So many, each at least 1, with every way to reach the total as likely."""
    cuts = [0, *sorted(chance.sample(range(1, total), count - 1)), total]
    return [after - before for before, after in itertools.pairwise(cuts)]


def _merges_of(vocabulary: SubwordVocabulary) -> dict[int, tuple[int, int]]:
    """For each piece, the two that it was merged from: of all such pairs, the earliest."""
    ids, merges = vocabulary.pieces, {}
    for piece, index in ids.items():
        halves = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        if known := [pair for pair in halves if pair[0] in ids and pair[1] in ids]:
            left, right = min(known, key=lambda pair: max(ids[x] * (len(x) > 1) for x in pair))
            merges[index] = ids[left], ids[right]
    return merges
