"""The CMU Pronouncing Dictionary. It ships with t2t, under the terms in `cmudict/NOTICE`."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import metrics, registry
from t2t.data_generators import text_files
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.text_problems import Text2TextProblem, VocabType

_DICTIONARY = Path(__file__).parent / "cmudict" / "cmudict-en-us.dict.gz"


def _split_of(word: str) -> str:
    """2% of words are dev and 5% are test."""
    percentile = zlib.crc32(word.encode()) % 100
    if percentile < 2:
        return DatasetSplit.EVAL
    return DatasetSplit.TEST if percentile < 7 else DatasetSplit.TRAIN


@registry.register_problem("g2p_cmudict")
class G2pCmudict(Text2TextProblem):
    """Lowercase English spelling to phonemes, with no stress marks. Needs no download."""

    vocab_type = VocabType.CHARACTER
    target_vocab_type = VocabType.TOKEN
    is_generate_per_split = True
    dataset_splits = (
        {"split": DatasetSplit.TRAIN, "shards": 4},
        {"split": DatasetSplit.EVAL, "shards": 1},
        {"split": DatasetSplit.TEST, "shards": 1},
    )

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        return [_DICTIONARY]

    def eval_metrics(self) -> Sequence[str]:
        return (*metrics.TEACHER_FORCED, "wer", "cer")  # Here wer is the phoneme error rate.

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        for line in text_files.read_lines(_DICTIONARY):
            word, _, phonemes = line.partition(" ")
            # Further pronunciations are listed as `word(2)`.
            if not word.endswith(")") and _split_of(word) == dataset_split:
                yield {"inputs": word, "targets": phonemes}
