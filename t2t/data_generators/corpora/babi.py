"""The 20 bAbI question-answering tasks, version 1.2.

By Weston, Bordes, Chopra, Rush, van Merriënboer, Joulin and Mikolov (2015). Copyright Facebook,
Inc., under CC BY 3.0.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import registry
from t2t.data_generators import text_files
from t2t.data_generators.download import extract, maybe_download
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.data_generators.text_problems import Samples, Text2ClassProblem, VocabType
from t2t.data_generators.vocabularies import sentences
from t2t.dims import Dim
from t2t.errors import UserError, choose, excerpt
from t2t.features import Feature

_ARCHIVE = "tasks_1-20_v1-2"
_SHA256 = "0364ebde659f14d11bc21744516c5ec49d3d06cb692733f66680771244998898"
_FOLDERS = {"1k": "en", "10k": "en-10k"}
_LINE = re.compile(r"(\d+) ([^\t]+)(?:\t([^\t]+)(?:\t.*)?)?")

Story = list[Sample]


@registry.register_problem
class BabiQa(Text2ClassProblem):
    """A story and a question, with one position a sentence. The answer is a class.

    The last tenth of the training stories is dev. The marks of supporting facts are not used.

    Attributes:
        task: From 1 to 20.
        size: "1k" or "10k" training questions.
    """

    vocab_type = VocabType.TOKEN
    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    task: int = 1
    size: str = "10k"
    base_url: str = "http://www.thespermwhale.com/jaseweston/babi"

    _answers: Sequence[str] = ()

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        if not 1 <= self.task <= 20:
            raise UserError(f"BabiQa.task must be from 1 to 20, but is {self.task}.")
        root, name = Path(tmp_dir, "babi"), choose("BabiQa.size", self.size, _FOLDERS)
        folder = root / _ARCHIVE / name
        if not folder.is_dir():
            file = f"{_ARCHIVE}.tar.gz"
            archive = maybe_download(f"{self.base_url}/{file}", root / file, _SHA256)
            folder = extract(archive, root / "unpacked") / _ARCHIVE / name
        paths = []
        for pattern in f"qa{self.task}_*_train.txt", f"qa{self.task}_*_test.txt":
            found = list(folder.glob(pattern))
            if len(found) != 1:
                raise UserError(f"{folder} must hold one file {pattern}, but has {len(found)}.")
            paths += found
        return paths

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        train, test = (list(_stories(path)) for path in self.source_files(tmp_dir))
        # In the tasks whose answers are lists, a few occur only in dev or test.
        self._answers = sorted({each["label"] for story in train + test for each in story})
        cut = len(train) - len(train) // 10
        splits = {DatasetSplit.TRAIN: train[:cut], DatasetSplit.EVAL: train[cut:]}
        return (sample for story in splits.get(dataset_split, test) for sample in story)

    def _inputs(self, training_samples: Samples) -> Feature:
        texts = sorted({x for each in training_samples() for x in sentences.split(each["inputs"])})
        vocabulary = self._vocabulary(lambda: ({"inputs": text} for text in texts), ["inputs"])
        width = max((len(vocabulary.encode_with_eos(text)) for text in texts), default=2)
        return Feature((Dim("inputs_time"), Dim("words", width)), "int64", vocabulary, "input")

    def _labels(self, training_samples: Samples) -> Sequence[str]:
        return self._answers


def _stories(path: Path) -> Iterator[Story]:
    """Lines are numbered within a story. A question has a tab and its answer after it."""
    story: Story = []
    facts: list[str] = []
    for number, line in enumerate(text_files.read_lines(path), 1):
        if not line.strip():
            continue
        if not (match := _LINE.fullmatch(line.strip())):
            raise UserError(f"{path}, line {number}: not a numbered sentence: {excerpt(line)}.")
        if match[1] == "1":
            if story:
                yield story
            story, facts = [], []
        if match[3]:
            story.append(
                {"inputs": "\n".join([*facts, match[2].strip()]), "label": match[3].strip()}
            )
        else:
            facts.append(match[2].strip())
    if story:
        yield story
