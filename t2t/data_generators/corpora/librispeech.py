"""LibriSpeech: read English, by Panayotov, Chen, Povey and Khudanpur (2015), under CC BY 4.0."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import registry
from t2t.data_generators import text_files
from t2t.data_generators.download import extract, maybe_download
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.speech_problems import SpeechRecognitionProblem
from t2t.errors import UserError, choose, excerpt

_SHA256 = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
}


@registry.register_problem
class Librispeech(SpeechRecognitionProblem):
    """Audio books and their text. The options train, dev and test list each split's parts."""

    is_generate_per_split = True
    dataset_splits = (
        {"split": DatasetSplit.TRAIN, "shards": 256},
        {"split": DatasetSplit.EVAL, "shards": 1},
        {"split": DatasetSplit.TEST, "shards": 1},
    )
    base_url: str = "https://www.openslr.org/resources/12"
    train: Sequence[str] = ("train-clean-100", "train-clean-360", "train-other-500")
    dev: Sequence[str] = ("dev-clean",)
    test: Sequence[str] = ("test-clean",)

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        splits = DatasetSplit.TRAIN, DatasetSplit.EVAL, DatasetSplit.TEST
        for split in splits:
            self._parts(split)  # A mistyped name should not wait for a download.
        return [path for split in splits for path in self._transcripts(tmp_dir, split)]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        for path in self._transcripts(tmp_dir, dataset_split):
            for line in filter(str.strip, text_files.read_lines(path)):
                name, *words = line.split()
                yield {"inputs": str(path.parent / f"{name}.flac"), "targets": " ".join(words)}

    def _parts(self, split: str) -> dict[str, str]:
        parts = {DatasetSplit.EVAL: self.dev, DatasetSplit.TEST: self.test}.get(split, self.train)
        if not isinstance(parts, list | tuple):
            raise UserError(f"List LibriSpeech's parts, as in ['dev-clean'], not {excerpt(parts)}.")
        return {part: choose("part of LibriSpeech", part, _SHA256) for part in parts}

    def _transcripts(self, tmp_dir: str, split: str) -> Iterator[Path]:
        root = Path(tmp_dir, "librispeech")
        for part, sha256 in self._parts(split).items():
            # A user's copy has all the parts in one folder. We unpack each on its own.
            folder = root / "LibriSpeech" / part
            if not folder.is_dir():
                if not (root / part).is_dir():
                    name = f"{part}.tar.gz"
                    archive = maybe_download(f"{self.base_url}/{name}", root / name, sha256)
                    extract(archive, root / part)
                folder = root / part / "LibriSpeech" / part
            if not (paths := sorted(folder.glob("*/*/*.trans.txt"))):
                raise UserError(f"{folder} has no transcripts, <speaker>/<chapter>/*.trans.txt.")
            yield from paths
