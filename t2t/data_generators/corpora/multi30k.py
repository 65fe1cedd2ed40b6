"""Multi30k: 29,000 image captions in English and German, with the 2016 test set.

By Desmond Elliott, Stella Frank, Khalil Sima'an and Lucia Specia (2016), from the Flickr30K
captions of Young, Lai, Hodosh and Hockenmaier (2014). For non-commercial research and education.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from t2t import registry
from t2t.data_generators.download import maybe_download
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.text_problems import Text2TextProblem, text2text_txt_iterator

_COMMIT = "a3d2e0d26b56f3846f66a952536ffed4e401d05a"
_STEMS = {
    DatasetSplit.TRAIN: "train",
    DatasetSplit.EVAL: "val",
    DatasetSplit.TEST: "test_2016_flickr",
}
_SHA256 = {
    "raw/test_2016_flickr.de.gz": (
        "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"
    ),
    "raw/test_2016_flickr.en.gz": (
        "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"
    ),
    "raw/train.de.gz": ("726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6"),
    "raw/train.en.gz": ("d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f"),
    "raw/val.de.gz": ("f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a"),
    "raw/val.en.gz": ("14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28"),
    "tok/test_2016_flickr.lc.norm.tok.de": (
        "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4"
    ),
    "tok/test_2016_flickr.lc.norm.tok.en": (
        "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2"
    ),
    "tok/train.lc.norm.tok.de": (
        "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505"
    ),
    "tok/train.lc.norm.tok.en": (
        "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119"
    ),
    "tok/val.lc.norm.tok.de": ("97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00"),
    "tok/val.lc.norm.tok.en": ("46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec"),
}


@registry.register_problem
class TranslateEndeMulti30k(Text2TextProblem):
    """English to German image captions, as they were written."""

    approx_vocab_size = 2**13
    is_generate_per_split = True
    dataset_splits = (
        {"split": DatasetSplit.TRAIN, "shards": 4},
        {"split": DatasetSplit.EVAL, "shards": 1},
        {"split": DatasetSplit.TEST, "shards": 1},
    )
    base_url: str = f"https://raw.githubusercontent.com/multi30k/dataset/{_COMMIT}/data/task1"

    _pattern = "raw/{stem}.{language}.gz"

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        return [path for split in _STEMS for path in self._files(tmp_dir, split)]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        english, german = self._files(tmp_dir, dataset_split)
        return text2text_txt_iterator(english, german)

    def _files(self, tmp_dir: str, split: str) -> list[Path]:
        names = [self._pattern.format(stem=_STEMS[split], language=each) for each in ("en", "de")]
        return [
            maybe_download(
                f"{self.base_url}/{name}", Path(tmp_dir, "multi30k", name), _SHA256[name]
            )
            for name in names
        ]


@registry.register_problem
class TranslateEndeMulti30kTok(TranslateEndeMulti30k):
    """The same, lowercased and tokenized by its makers, as most papers use it."""

    _pattern = "tok/{stem}.lc.norm.tok.{language}"

    def bleu_tokenize(self) -> str:
        return "none"
