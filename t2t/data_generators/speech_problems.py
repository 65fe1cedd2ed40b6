"""The base class for recordings and their transcripts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from t2t.data_generators import audio
from t2t.data_generators.media_files import media
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.text_problems import Samples, Text2TextProblem, VocabType, text_feature
from t2t.dims import Dim
from t2t.errors import UserError, excerpt
from t2t.features import NAME, Feature, Features, FilterBank

__all__ = ["SpeechRecognitionProblem"]

METRICS = ("log_perplexity", "accuracy_per_sequence", "wer", "cer")
TIME = Dim("inputs_time")
_NAME_BYTES = 256
NAME_FEATURE = Feature((Dim("name_bytes", _NAME_BYTES),), "uint8")


class SpeechRecognitionProblem(Text2TextProblem):
    """Samples are `{"inputs": a path or a Waveform, "targets": text}`, and perhaps a "name".

    Attributes:
        sample_rate: Recordings are brought to this.
        channel: The one to take, from 0. By default they are mixed.
        normalization: Each recording gets mean 0 and variance 1: in each of its "channels", over
            the whole "utterance", or "none".
        speeds: Training has each recording once at each of these.
    """

    vocab_type = VocabType.CHARACTER
    approx_vocab_size = 2**10
    sample_rate: int = 16000
    channel: int | None = None
    mel_bins: int = 80
    window_ms: int = 25
    hop_ms: int = 10
    normalization: str = "channels"
    speeds: Sequence[float] = (1.0,)
    skip_bad_files: bool = False

    _text_keys = ("targets",)

    def features(self, training_samples: Samples) -> Features:
        settings = FilterBank(
            self.sample_rate, self.window_ms, self.hop_ms, self.normalization, self.channel
        )
        if not 1 <= self.mel_bins <= 1024:
            raise UserError(f"mel_bins must be from 1 to 1,024, but is {self.mel_bins}.")
        audio.mel_filters(settings, self.mel_bins)
        speeds = self.speeds if isinstance(self.speeds, list | tuple) else ()
        if not speeds or not all(isinstance(x, int | float) and 0.5 <= x <= 2 for x in speeds):
            raise UserError(f"speeds must be a list of numbers from 0.5 to 2, not {self.speeds}.")
        dims = TIME, Dim("mel_bins", self.mel_bins)
        return {
            "inputs": Feature(dims, "float32", role="input", audio=settings, kind="frames"),
            "targets": text_feature("targets", self._vocabulary(training_samples, ["targets"])),
            NAME: NAME_FEATURE,
        }

    def eval_metrics(self) -> Sequence[str]:
        return METRICS

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterator[Sample]:
        for sample in samples:
            source = sample.get("inputs")
            stem = Path(source).stem if isinstance(source, str | os.PathLike) else ""
            row = {**sample, NAME: name_values(sample.get(NAME, stem))}
            if split != DatasetSplit.TRAIN or not media.is_source(source, features["inputs"]):
                yield row
            else:
                yield from (row | {"inputs": media.Played(source, x)} for x in self.speeds)  # type: ignore[arg-type]


def name_values(name: object) -> np.ndarray:
    """UTF-8, then zeros. A program that serves a loss knows an utterance by this."""
    data = name.encode(errors="replace") if isinstance(name, str) else None
    if data is None or len(data) > _NAME_BYTES:
        raise UserError(f"A name is text of up to {_NAME_BYTES} bytes, unlike {excerpt(name)}.")
    return np.frombuffer(data.ljust(_NAME_BYTES, b"\0"), np.uint8)
