"""Users' own pairs of texts, with no Python."""

from collections.abc import Iterator

from t2t import registry
from t2t.data_generators.own_files.file_problems import PairFilesProblem
from t2t.data_generators.problem import Sample


@registry.register_problem("text2text_files")
class Text2TextFiles(PairFilesProblem):
    """Your own pairs: two parallel files, or one TSV, CSV or JSON Lines file."""

    tokenize: str = "auto"

    def bleu_tokenize(self) -> str:
        return self.tokenize

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        chats = None if paths[1:] else self._chats(paths[0])
        return chats or ({"inputs": a, "targets": b} for a, b in self._pairs(paths))
