"""Pairs and chats as the rows of a language model, whose loss counts only the answers."""

from collections.abc import Iterable, Iterator
from typing import Any

from t2t.data_generators import records
from t2t.data_generators.problem import Sample
from t2t.data_generators.vocabularies import chats
from t2t.errors import UserError, excerpt
from t2t.features import SCORED


def rows(samples: Iterable[Sample], vocabulary: Any, problem: str) -> Iterator[Sample]:
    for number, sample in enumerate(samples, 1):
        try:
            yield from _rows(_messages(sample), vocabulary)
        except UserError as error:
            raise UserError(f"{problem}, sample {number}: {error}") from None


def _messages(sample: Sample) -> chats.Messages:
    """A pair is a question and its answer. With an empty side it is no chat."""
    if "messages" in sample:
        return chats.checked(sample["messages"])
    sides = {"user": sample.get("inputs"), "assistant": sample.get("targets")}
    if not all(isinstance(each, str) for each in sides.values()):
        raise UserError(f"it needs texts as inputs and targets, or messages: {excerpt(sample)}.")
    messages = [{"role": role, "content": text} for role, text in sides.items()]
    return chats.checked(messages) if all(sides.values()) else []


def _rows(messages: chats.Messages, vocabulary: Any) -> Iterator[Sample]:
    """Each answer follows the very prompt that decoding would make for it.

    So a chat is one row, unless its template rewrites earlier turns. One with no answer is empty.
    """
    ids: list[int] = []
    scored: list[int] = []
    for index, each in enumerate(messages):
        if index and each["role"] == "assistant" and each["content"].strip():
            prompt = vocabulary.encode_chat(messages[:index])
            if prompt[: len(ids)] != ids:
                yield {"targets": records.FinalIds(ids), SCORED: scored}
                scored = []
            answer = vocabulary.encode_answer(messages[: index + 1])
            scored = [*scored, *[0] * (len(prompt) - len(scored)), *[1] * len(answer)]
            if len(ids := prompt + answer) > records.LONGEST_SEQUENCE:
                break
    yield {"targets": records.FinalIds(ids), SCORED: scored}
