import gzip
import json
import string
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t import UserError
from t2t.compat import text_encoder
from t2t.data_generators import schema
from t2t.data_generators.vocabularies import old_vocabularies
from tests.compat.old_files import SUBTOKENS, write_subwords


def cases(shared, name):
    return [*map(json.loads, (shared / f"t2t1/text/{name}.jsonl").read_text().splitlines())]


@pytest.mark.parametrize("name", ["subword", "token", "byte"])
def test_the_recorded_ids_and_text(shared, name):
    folder = shared / "t2t1/text"
    vocabulary = schema.read_vocabulary(folder / ("bytes" if name == "byte" else f"vocab.{name}s"))
    vocabulary = type(vocabulary).from_bytes(vocabulary.to_bytes())
    for case in cases(shared, name):
        assert vocabulary.encode(case["text"]) == case["ids"]
        assert getattr(vocabulary, "spelled", vocabulary.decode)(case["ids"]) == case["decoded"]
        if name == "subword":
            assert old_vocabularies.split_words(case["text"]) == case["tokens"]


def test_the_recorded_text_of_random_ids(shared):
    encoder = text_encoder.SubwordTextEncoder(shared / "t2t1/text/vocab.subwords")
    for case in cases(shared, "subword_decode"):
        assert encoder.decode(case["ids"]) == case["decoded"]
        assert encoder.vocabulary.decode(case["ids"]) == case["decoded_strip_extraneous"]


def test_letters_newer_than_unicode_11_split_otherwise_and_still_come_back(shared):
    vocabulary = schema.read_vocabulary(shared / "t2t1/text/vocab.subwords")
    for case in cases(shared, "subword_unicode_version"):
        assert old_vocabularies.split_words(case["text"]) != case["tokens"]
        assert vocabulary.decode(vocabulary.encode(case["text"])) == case["text"]


def test_words_are_the_letters_and_digits_of_unicode():
    for character in map(chr, range(0x30000)):
        is_word = unicodedata.category(character)[0] in "LN"
        assert (len(old_vocabularies.split_words(f"a{character}")) == 1) == is_word


def test_a_worked_example(tmp_path):
    vocabulary = old_vocabularies.read(write_subwords(tmp_path / "vocab.subwords"))
    pieces = [SUBTOKENS[i] for i in vocabulary.encode("red rot_é")]
    assert pieces == ["red_", "ro", "t", "_", "\\", "u", "_", "\\", "2", "3", "3", ";", "_"]


@given(st.text(), st.lists(st.integers(-2, len(SUBTOKENS) + 2)))
def test_any_text_comes_back_and_any_ids_decode(text, ids):
    vocabulary = old_vocabularies.OldSubwords(SUBTOKENS)
    assert vocabulary.decode([*vocabulary.encode(text), 1, 0]) == text
    vocabulary.decode(ids).encode()


@pytest.mark.parametrize("number", ["55296", "1114112", "9" * 5000])
def test_an_escape_of_no_character(number):
    vocabulary = old_vocabularies.OldSubwords(SUBTOKENS)
    assert vocabulary.decode(SUBTOKENS.index(each) for each in f"\\{number};_") == "\u3013"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("utf-16"),
        lambda text: gzip.compress(text.encode() + b"\n\n"),
    ],
)
def test_a_file_that_was_saved_again_gives_the_same_ids(tmp_path, saved):
    tokens = "\n".join(["<pad>", "<EOS>", *string.digits, "UNK", ""])
    for name, text in ("tokens", tokens), ("subwords", write_subwords(tmp_path / "v").read_text()):
        (tmp_path / f"a.{name}").write_text(text)
        (tmp_path / f"b.{name}").write_bytes(saved(text))
        first, second = (schema.read_vocabulary(tmp_path / f"{x}.{name}") for x in "ab")
        assert first.fingerprint == second.fingerprint


def test_unknown_tokens_and_bad_files(tmp_path):
    (path := tmp_path / "vocab.tokens").write_text("<pad>\n<EOS>\na\n?\n")
    assert schema.read_vocabulary(path, "?").encode("a b") == [2, 3]
    with pytest.raises(UserError, match=r"'b' is not in the \.tokens vocabulary"):
        schema.read_vocabulary(path).encode("a b")
    with pytest.raises(UserError, match="no line 'OOV'"):
        schema.read_vocabulary(path, "OOV")
    with pytest.raises(UserError, match=r"is not a \.subwords file"):
        schema.read_vocabulary(path.rename(tmp_path / "vocab.subwords"))
    path.write_text("\n")
    with pytest.raises(UserError, match="is empty"):
        schema.read_vocabulary(path)
    with pytest.raises(UserError, match="cut short"):
        old_vocabularies.OldSubwords(SUBTOKENS[:6]).encode("x")
