"""Tiny Shakespeare: 40,000 lines of the plays, as Andrej Karpathy compiled them in 2015."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import registry
from t2t.data_generators import text_files
from t2t.data_generators.download import maybe_download
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.data_generators.text_problems import Text2SelfProblem, VocabType

_COMMIT = "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


@registry.register_problem
class LanguagemodelShakespeareCharacters(Text2SelfProblem):
    """Shakespeare as one running text of characters. The last tenth is dev."""

    vocab_type = VocabType.CHARACTER
    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH[:2]
    packed_length = 128
    base_url: str = f"https://raw.githubusercontent.com/karpathy/char-rnn/{_COMMIT}/data"

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        name = "tinyshakespeare/input.txt"
        return [maybe_download(f"{self.base_url}/{name}", Path(tmp_dir, name), _SHA256)]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        [path] = self.source_files(tmp_dir)
        text = "".join(f"{line}\n" for line in text_files.read_lines(path))
        cut = len(text) * 9 // 10
        yield {"targets": text[:cut] if dataset_split == DatasetSplit.TRAIN else text[cut:]}
