"""AN4, by Alex Acero and others at Carnegie Mellon University, under a BSD licence."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import registry
from t2t.data_generators import download, text_files
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.data_generators.speech_problems import SpeechRecognitionProblem
from t2t.data_generators.text_problems import VocabType
from t2t.data_generators.vocabularies.lexicons import SoundVocabulary
from t2t.errors import UserError, excerpt

_LIST = "etc/an4_train.fileids"
_DEV_EVERY = 10
_ENDINGS = (".wav", ".flac", ".opus", ".sph")


@registry.register_problem("speech_an4")
class SpeechAn4(SpeechRecognitionProblem):
    """Spelled names, numbers and commands. Every tenth training speaker is held out as dev.

    Attributes:
        use_sounds: A model learns the sounds of the corpus's own lexicon, and not whole words.
    """

    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    vocab_type = VocabType.TOKEN
    use_sounds: bool = False

    def _begin(self, data_dir: Path, tmp_dir: Path) -> None:
        self._tmp_dir = str(tmp_dir)

    def _sounds(self) -> SoundVocabulary | None:
        if self.use_sounds and not self.lexicon:
            lexicon = SoundVocabulary.read(_root(self._tmp_dir) / "etc/an4.dic").lexicon
            # Here A is always the letter, and the lexicon lists the article first.
            return SoundVocabulary({**lexicon, "A": [["EY"]]})
        return super()._sounds()

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        root = _root(tmp_dir)
        return [*sorted(root.glob("etc/an4*")), *sorted(root.glob("wav/*/*/[!.]*"))]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        is_test = dataset_split == DatasetSplit.TEST
        utterances = list(_utterances(_root(tmp_dir), "test" if is_test else "train"))
        speakers = sorted({path.parent.name for path, _ in utterances})
        held_out = speakers[::-_DEV_EVERY]
        for path, text in utterances:
            if is_test or (path.parent.name in held_out) == (dataset_split == DatasetSplit.EVAL):
                yield {"inputs": str(path), "targets": text}


def _root(tmp_dir: str) -> Path:
    root = Path(tmp_dir, "an4")
    for folder in root, root / "an4":
        if (folder / _LIST).exists():
            return folder
    if archive := min(root.glob("an4*.tar*"), default=None):
        return download.extract(archive, root / "unpacked") / "an4"
    raise UserError(f"{root} has no {_LIST}. Put a copy of github.com/cmusphinx/an4 there.")


def _utterances(root: Path, part: str) -> Iterator[tuple[Path, str]]:
    lists = tuple(root / f"etc/an4_{part}.{kind}" for kind in ("fileids", "transcription"))
    for name, line in text_files.read_parallel(lists):
        *words, said_of = line.split() or [""]
        if said_of != f"({Path(name.strip()).name})":
            raise UserError(f"{lists[1]} has {excerpt(line)} where {name} should be.")
        paths = [root / "wav" / f"{name.strip()}{ending}" for ending in _ENDINGS]
        text = " ".join(each for each in words if not re.fullmatch("</?s>", each))
        yield next(filter(Path.exists, paths), paths[0]), text
