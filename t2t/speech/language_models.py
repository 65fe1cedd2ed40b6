"""Reads ARPA files, and scores words through KenLM."""

import math
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from t2t.data_generators.vocabularies.lexicons import is_word
from t2t.errors import UserError, excerpt, import_extra

# In log10. A hotword is at least so likely, even if the language model lacks it.
_LEAST_OF_A_HOTWORD = -4.0


def library(part: str = "decoder") -> Any:
    return import_extra(f"flashlight.lib.text.{part}", "lexicon")


class Arpa:
    """A copy of an ARPA file in the strict form that KenLM reads.

    Attributes:
        words: Those that it knows.
    """

    def __init__(self, lines: Iterable[str], name: str) -> None:
        self._name, self._folder, self.words = name, tempfile.TemporaryDirectory(), list[str]()
        self._path = Path(self._folder.name, "lm.arpa")
        with self._path.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in self._strict(iter(lines)))

    def _strict(self, lines: Iterator[str]) -> Iterator[str]:
        """It has no text above its data, has tabs between fields, and has at least two orders."""
        if not any(line.strip() == "\\data\\" for line in lines):
            raise UserError(f"{self._name} is not an ARPA file, since no line says \\data\\.")
        yield "\\data\\"
        order, orders, ending = 0, 0, "0"
        for fields in filter(None, map(str.split, lines)):
            if section := re.fullmatch(r"\\(\d+)-grams:|\\end\\", fields[0]):
                if orders == 1:
                    yield "ngram 2=1" if section[1] else f"\n\\2-grams:\n{ending}\t<s> </s>"
                order = int(section[1] or 0)
                yield f"\n{fields[0]}"
            elif not order:
                orders += 1
                yield "ngram " + "".join(fields[1:])
            else:
                self.words += filter(is_word, fields[1:2] if order == 1 else ())
                ending = fields[0] if fields[1:2] == ["</s>"] else ending
                yield "\t".join([fields[0], " ".join(fields[1 : order + 1]), *fields[order + 1 :]])

    def over(self, words: Sequence[str]) -> Any:
        """The library's language model, which takes the indices of these distinct words."""
        try:
            names = library("dictionary").Dictionary(list(words))
            return library("decoder.kenlm").KenLM(str(self._path), names)
        except RuntimeError as error:
            cause = excerpt(" ".join(str(error).splitlines()[1:] or [str(error)]), 200)
            raise UserError(f"{self._name} is not a valid ARPA file: {cause}.") from None
        finally:
            self._folder.cleanup()


def with_hotwords(inner: Any, weight: float, hot: Collection[int], bonus: float) -> Any:
    """A language model in nats, with its weight applied."""
    scale = weight * math.log(10)

    class Boosted(library().LM):  # type: ignore[misc]
        def start(self, has_nothing: bool) -> Any:
            return inner.start(has_nothing)

        def score(self, state: Any, index: int) -> tuple[Any, float]:
            state, score = inner.score(state, index)
            if index in hot:
                return state, scale * max(score, _LEAST_OF_A_HOTWORD) + bonus
            return state, scale * score

        def finish(self, state: Any) -> tuple[Any, float]:
            state, score = inner.finish(state)
            return state, scale * score

    return Boosted()
