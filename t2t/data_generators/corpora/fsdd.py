"""The Free Spoken Digit Dataset, by Zohar Jackson and its contributors, under CC BY-SA 4.0."""

import collections
import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from t2t import registry, storage
from t2t.data_generators import audio, download
from t2t.data_generators.problem import ONE_SHARD_EACH, DatasetSplit, Sample
from t2t.data_generators.speech_problems import TIME, SpeechRecognitionProblem
from t2t.data_generators.text_problems import Samples, VocabType
from t2t.errors import UserError
from t2t.features import ALIGNMENT, Feature, Features

_WORDS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
_COMMIT = "26eb9aaf76e81b692f806f9140c2d2777410d7a1"
# Neighbouring takes sound alike, so dev is spread over all of them and training misses no kind.
_TAKES = {DatasetSplit.TEST: range(5), DatasetSplit.EVAL: range(9, 50, 9)}
_MOST_DIGITS = 7
_GAP_SECONDS = 0.05, 0.5


class _Recording(NamedTuple):
    path: Path
    word: str
    speaker: str
    take: int


@registry.register_problem
class SpeechFsdd(SpeechRecognitionProblem):
    """Single spoken digits. Takes 0 to 4 are the makers' test set, and every ninth is dev."""

    is_generate_per_split = True
    dataset_splits = ONE_SHARD_EACH
    url: str = f"https://github.com/Jakobovski/free-spoken-digit-dataset/archive/{_COMMIT}.tar.gz"
    vocab_type = VocabType.TOKEN
    sample_rate = 8000
    mel_bins = 40
    # The mean of a channel over one word is much of what tells the words apart.
    normalization = "utterance"

    # Of each recording's name and bytes, since the bytes of the host's archives are not stable.
    _sha256 = "45a9b976ba3397a2fd5c70a9f2e43c34f442a3a6be47392ecfc41174b678f37e"

    def source_files(self, tmp_dir: str) -> Sequence[Path]:
        root = Path(tmp_dir, "fsdd")
        folder = root / "recordings"
        if not folder.is_dir() and (archive := next(root.glob("recordings.tar*"), None)):
            folder = download.extract(archive, root / "unpacked") / "recordings"
        elif not folder.is_dir():
            self._download(folder)
        if not (paths := _wav_files(folder)):
            raise UserError(f"{folder} has no recordings, such as 0_george_0.wav.")
        return paths

    def _download(self, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(storage.PARTIAL_SUFFIX, ".", folder.parent) as scratch:
            with Path(scratch, "archive").open("wb") as file:
                download.fetch(self.url, file, folder)
            unpacked = download.extract(file.name, Path(scratch, "unpacked"))
            found, digest = next(unpacked.glob("*/recordings"), unpacked), hashlib.sha256()
            for path in _wav_files(found):
                digest.update(path.name.encode() + path.read_bytes())
            if digest.hexdigest() != self._sha256:
                raise UserError(
                    f"The recordings in {self.url} are not the expected ones. Try again, or put "
                    f"them in {folder} yourself."
                )
            found.rename(folder)

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        for each in self._recordings(tmp_dir, dataset_split):
            yield {"inputs": str(each.path), "targets": each.word}

    def _recordings(self, tmp_dir: str, split: str) -> Iterator[_Recording]:
        for path in self.source_files(tmp_dir):
            if not (match := re.fullmatch("([0-9])_(.+)_([0-9]+)", path.stem)):
                raise UserError(f"{path} is not named <digit>_<speaker>_<take>.")
            take = int(match[3])
            if split == next((k for k in _TAKES if take in _TAKES[k]), DatasetSplit.TRAIN):
                yield _Recording(path, _WORDS[int(match[1])], match[2], take)


def _wav_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[wW][aA][vV]"))


@registry.register_problem
class SpeechFsddConnected(SpeechFsdd):
    """Strings of 1 to 7 digits from one speaker within one split, with random silences.

    Attributes:
        train_passes: How many training strings each recording is in.
        test_passes: The same for dev and test.
    """

    train_passes: int = 12
    test_passes: int = 5

    def features(self, training_samples: Samples) -> Features:
        features = super().features(training_samples)
        has_words = getattr(features["targets"].vocabulary, "kind", "") == VocabType.TOKEN
        return {**features, **({ALIGNMENT: Feature((TIME,))} if has_words else {})}

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        """Samples have "spans" too: the start and end of each word, in seconds."""
        random = np.random.default_rng(np.random.randint(2**31))
        is_training = dataset_split == DatasetSplit.TRAIN
        speakers = collections.defaultdict(list)
        for each in self._recordings(tmp_dir, dataset_split):
            speakers[each.speaker].append((each.word, audio.read_audio(each.path)))
        for turn in range(self.train_passes if is_training else self.test_passes):
            for speaker, recordings in speakers.items():
                left = [recordings[index] for index in random.permutation(len(recordings))]
                while left:
                    count = random.integers(1, _MOST_DIGITS + 1)
                    (words, sounds), left = zip(*left[:count], strict=True), left[count:]
                    speed = random.choice(self.speeds) if is_training else 1
                    waveform, spans = self._joined(sounds, speed, random)
                    name = f"{speaker}-{turn}-{len(left)}"
                    yield {"inputs": waveform, "targets": " ".join(words), "name": name} | {
                        "spans": spans
                    }

    def _joined(
        self, sounds: Sequence[audio.Waveform], speed: float, random: np.random.Generator
    ) -> tuple[audio.Waveform, list[tuple[float, float]]]:
        rate = self.sample_rate
        gaps = (random.uniform(*_GAP_SECONDS, len(sounds) + 1) * rate).astype(int)
        parts, spans = [np.zeros(gaps[0])], []
        for (samples, own_rate), gap in zip(sounds, gaps[1:], strict=True):
            start = sum(map(len, parts)) / rate
            parts += [audio.resampled(samples, own_rate * speed, rate), np.zeros(gap)]
            spans.append((start, start + len(parts[-2]) / rate))
        joined = np.concatenate(parts)
        # Digital silence would mark the gaps as no microphone does. This is 50 dB below the peak.
        joined += random.normal(0, 0.003 * np.abs(joined).max(), len(joined))
        return audio.Waveform(joined, rate), spans

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterator[Sample]:
        settings, vocabulary = features["inputs"].audio, features["targets"].vocabulary
        assert settings and vocabulary
        # Each string has one speed already.
        for row in super()._rows(samples, features, DatasetSplit.EVAL):
            row = dict(row)
            spans = row.pop("spans")
            if ALIGNMENT in features:
                centres = settings.centres(len(row["inputs"].samples))
                row[ALIGNMENT] = np.zeros(len(centres), np.int64)
                for label, (start, end) in zip(
                    vocabulary.encode(row["targets"]), spans, strict=True
                ):
                    row[ALIGNMENT][(centres >= start) & (centres < end)] = label
            yield row
