"""The vocabularies as TensorFlow ops. Each gives the ids and the text that its Python twin does."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from t2t.errors import import_extra

# What Python takes for whitespace, as RE2 writes it. The last is U+3000.
_SPACES = "".join(f"\\x{{{c:x}}}" for c in range(0x3001) if chr(c).isspace())


def repaired(texts: tf.Tensor) -> tf.Tensor:
    """Bytes that are not UTF-8 become U+FFFD."""
    return tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")


def stripped(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(texts, f"^[{_SPACES}]+|[{_SPACES}]+$", "")


def _pieces(texts: tf.Tensor, separator: str) -> tf.RaggedTensor:
    pieces = tf.strings.split(texts, separator)
    return tf.ragged.boolean_mask(pieces, pieces != "")


def sentences(texts: tf.Tensor) -> tf.RaggedTensor:
    """[batch] to [batch, sentences], as `sentences.split`."""
    cut = tf.strings.regex_replace(stripped(texts), f"([.?!])[{_SPACES}]+", "\\1\n")
    cut = tf.strings.regex_replace(cut, f"[{_SPACES}]*\n[{_SPACES}]*", "\n")
    return tf.strings.regex_replace(_pieces(cut, "\n"), f"([^{_SPACES}])([.?!])$", r"\1 \2")


class Tokenizer(tf.Module):
    """`spellings` has the bytes of each id."""

    def __init__(self, spellings: Sequence[str | bytes], separator: str = "") -> None:
        super().__init__()
        self._spellings, self._separator = tf.constant(spellings, tf.string), separator

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """[batch] to int64 [batch, ids], with no end of sentence."""
        raise NotImplementedError

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return repaired(self._joined(ids))

    def _joined(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return tf.strings.reduce_join(tf.gather(self._spellings, ids), 1, separator=self._separator)


class Bytes(Tokenizer):
    def __init__(self) -> None:
        super().__init__([b"", b"", *(bytes([byte]) for byte in range(256))])

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        values = tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8)
        lengths = tf.cast(tf.strings.length(texts), tf.int64)
        return tf.RaggedTensor.from_row_lengths(tf.cast(values, tf.int64) + 2, lengths)


class Tokens(Tokenizer):
    """Words, or with no separator characters."""

    def __init__(
        self,
        spellings: list[str],
        first_id: int,
        unknown_id: int | None,
        separator: str,
        aliases: Mapping[str, str],
    ) -> None:
        super().__init__(spellings, separator)
        ids = {token: index for index, token in enumerate(spellings) if index >= first_id}
        ids |= {alias: ids[token] for alias, token in aliases.items()}
        values = tf.constant([*ids.values()], tf.int64)
        self._table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer([*ids], values),
            -1 if unknown_id is None else unknown_id,
        )

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        if self._separator:
            tokens = _pieces(tf.strings.regex_replace(texts, f"[{_SPACES}]", " "), " ")
        else:
            tokens = tf.strings.unicode_split(texts, "UTF-8")
        ids = self._table.lookup(tokens.values)
        tf.debugging.assert_non_negative(ids, "A token is not in the vocabulary.")
        return tokens.with_values(ids)


class Subwords(Tokenizer):
    def __init__(self, vocabulary: Any, space_mark: str) -> None:
        super().__init__(vocabulary.spellings)
        text = import_extra("tensorflow_text", "serve")
        self._pieces = text.SentencepieceTokenizer(vocabulary.to_bytes())
        self._mark, self._lead = vocabulary.encode(space_mark), len(vocabulary.encode("\n"))
        self._space_mark = space_mark

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """As in Python, each part after a mark is led by a newline, whose ids become the mark's."""
        parts = tf.strings.split(texts, self._space_mark)
        follows = tf.ragged.range(parts.row_lengths()).values > 0
        ids = self._pieces.tokenize(tf.where(follows, "\n" + parts.values, parts.values))
        count = tf.cast(follows, tf.int64)
        places = tf.ragged.range(ids.row_lengths())
        ids = tf.ragged.boolean_mask(ids, places >= self._lead * count[:, None])
        marks = tf.gather(self._mark, tf.ragged.range(len(self._mark) * count))
        joined = parts.with_values(tf.concat([marks, ids], 1)).merge_dims(1, 2)
        return tf.cast(joined, tf.int64)

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        return tf.strings.regex_replace(super().decode(ids), r"\A ", "", replace_global=False)


def with_end(ids: tf.RaggedTensor, end: int) -> tf.RaggedTensor:
    return tf.concat([ids, tf.fill([ids.nrows(), 1], tf.constant(end, tf.int64))], 1)


def sentence_rows(texts: tf.Tensor, tokenizer: Tokenizer, width: int, end: int) -> tf.RaggedTensor:
    """[batch] to [batch, rows, width], as `sentences.encode`."""
    found = sentences(texts)
    ids = tokenizer.encode(found.values)
    starts = tf.ragged.range(tf.zeros_like(ids.row_lengths()), ids.row_lengths(), width - 1)
    sizes = tf.minimum(ids.row_lengths()[:, None] - starts, width - 1)
    rows = with_end(tf.RaggedTensor.from_row_lengths(ids.values, sizes.values), end)
    dense = tf.reshape(rows.to_tensor(shape=[None, width]), [-1, width])
    return found.with_values(sizes.with_values(dense)).merge_dims(1, 2)
