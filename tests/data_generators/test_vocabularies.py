import re
import tracemalloc

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

from t2t import UserError
from t2t.data_generators import subwords, vocabularies
from t2t.data_generators.subwords import SubwordVocabulary
from t2t.data_generators.vocabularies import (
    ByteVocabulary,
    CharacterVocabulary,
    ClassLabels,
    TokenVocabulary,
)
from tests.helpers import toy_pairs

CORPUS = [text for pair in toy_pairs(200) for text in pair] + ["<pad> <unk> <0x41> ▁ \\ </s>"]
SUBWORDS = SubwordVocabulary.build(CORPUS, 330)
ALL = [
    SUBWORDS,
    ByteVocabulary(),
    TokenVocabulary.build(CORPUS, 100),
    CharacterVocabulary.build(CORPUS, 100),
    ClassLabels(["no", "yes"]),
]


@pytest.mark.parametrize("vocabulary", ALL[:2])
@given(st.text() | st.text(" ▁\t\n\r\\_\0red"))
@example("<pad></s> <unk><0x41>")
@example("▁ ▁▁a ")
@example("\ufeff \ufffd ﬁ Å")
def test_subwords_and_bytes_round_trip_any_text(vocabulary, text):
    ids = vocabulary.encode(text)
    assert vocabulary.decode(ids) == text
    assert all(2 <= i < vocabulary.vocab_size for i in ids)


@pytest.mark.parametrize("vocabulary", ALL)
@given(st.lists(st.integers(-3, 400)))
def test_any_ids_decode_to_valid_text(vocabulary, ids):
    text = vocabulary.decode(ids)
    assert text.encode().decode() == text


def test_subwords_are_plain_sentencepiece():
    peer = sentencepiece.SentencePieceProcessor(model_proto=SUBWORDS.to_bytes())
    assert SUBWORDS.encode("red  grün 猫") == peer.encode("red  grün 猫")
    assert len(SUBWORDS.encode("red grün")) == 2


def test_a_subword_vocabulary_is_repeatable_and_grows_to_hold_its_characters():
    assert SubwordVocabulary.build(CORPUS, 330).fingerprint == SUBWORDS.fingerprint
    characters = "".join(chr(0x4E00 + i) for i in range(500))
    assert SubwordVocabulary.build([characters], 50).vocab_size > 756


@pytest.mark.parametrize("kind", [TokenVocabulary, CharacterVocabulary, ClassLabels])
def test_odd_tokens_keep_their_ids_when_saved(kind):
    tokens = ["\r", "\t", " ", "'", '"', "\n", "\\", "\u2028", "\ufeff", "", "<pad>"]
    assert kind.from_bytes(kind(tokens).to_bytes()).tokens == tokens


def test_tokens_are_ordered_by_count_and_reserved_names_are_plain_words():
    vocabulary = TokenVocabulary.build(["b <EOS> a a", "a b\tc <UNK>"], size=6)
    assert vocabulary.encode("a b <EOS> c <UNK>") == [3, 4, 5, 2, 2]
    assert vocabulary.decode([3, 2, 1, 0]) == "a <UNK>"


def test_a_lone_surrogate_is_refused():
    for vocabulary in ALL[:2]:
        with pytest.raises(UserError, match="lone surrogate"):
            vocabulary.encode("a\ud800")


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_counting_stays_within_its_budget_and_keeps_common_tokens(monkeypatch):
    monkeypatch.setattr(vocabularies, "_COUNTER_BUDGET", 50_000)

    def count(lines):
        return peak_bytes(lambda: vocabularies.count_tokens(["the", f"w{i}"] for i in range(lines)))

    (_, small), (counts, large) = count(5_000), count(50_000)
    assert counts[0] == ("the", 50_000)
    assert large < 1.5 * small


@pytest.mark.parametrize("kind", [SubwordVocabulary, TokenVocabulary])
def test_a_token_of_100_000_characters_costs_little(kind):
    giant = "".join("abcdefg"[i * i % 7] for i in range(100_000))
    vocabulary, peak = peak_bytes(lambda: kind.build([*CORPUS, giant], 400))
    assert peak < 2_000_000 and len(vocabulary.to_bytes()) < 20_000
    assert vocabulary.decode(vocabulary.encode(giant)) in (giant, "<UNK>")


def test_a_long_text_in_pieces_gives_the_ids_of_the_whole(monkeypatch):
    text = "red  green\nblue red rot " * 20
    vocabulary = subwords.SubwordVocabulary.build([text], 300)
    whole = vocabulary.encode(text)
    monkeypatch.setattr(subwords, "_LONGEST_PIECE", 0)
    monkeypatch.setattr(
        subwords, "_PIECE", re.compile(subwords._PIECE.pattern.replace(str(2**18), "13"), re.S)
    )
    assert (
        vocabulary.encode(text) == whole
        and vocabulary.decode(vocabulary.encode("red" * 9)) == "red" * 9
    )
