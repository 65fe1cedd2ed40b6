"""The base class for recordings and their transcripts."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from t2t.data_generators import audio, ngrams
from t2t.data_generators.media_files import media
from t2t.data_generators.problem import DatasetSplit, Sample
from t2t.data_generators.records import FinalIds
from t2t.data_generators.text_problems import Samples, Text2TextProblem, VocabType, text_feature
from t2t.data_generators.vocabularies.lexicons import SoundVocabulary
from t2t.data_generators.vocabularies.speech_vocabularies import WhisperVocabulary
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
            the whole "utterance", or "none". "fixed" is for streams, and "whisper" and "waveform"
            give the frames that Whisper and wav2vec 2.0 take.
        speeds: Training has each recording once at each of these.
        ngram_order: When above 0, a language model of so many words is estimated from the training
            transcripts. A run keeps it, and a CTC or HMM model decodes with it.
        lexicon: A file with a word and its sounds on each line. The model then learns sounds.
        language: For Whisper, the code of the recordings' language. By default it detects each.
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
    ngram_order: int = 0
    lexicon: str | None = None
    language: str = ""

    _file_options = (*Text2TextProblem._file_options, "lexicon")
    _text_keys = ("targets",)

    def features(self, training_samples: Samples) -> Features:
        settings = FilterBank(
            self.sample_rate, self.window_ms, self.hop_ms, self.normalization, self.channel
        )
        if not 1 <= self.mel_bins <= 1024:
            raise UserError(f"mel_bins must be from 1 to 1,024, but is {self.mel_bins}.")
        if self.normalization != "waveform":
            audio.mel_filters(settings, self.mel_bins)
        elif self.mel_bins != settings.hop + 1:
            raise UserError(f"With normalization = 'waveform', mel_bins is {settings.hop + 1}.")
        if self.ngram_order not in (0, 2, 3, 4, 5, 6):
            raise UserError(f"ngram_order must be 0, or from 2 to 6, not {self.ngram_order}.")
        speeds = self.speeds if isinstance(self.speeds, list | tuple) else ()
        if not speeds or not all(isinstance(x, int | float) and 0.5 <= x <= 2 for x in speeds):
            raise UserError(f"speeds must be a list of numbers from 0.5 to 2, not {self.speeds}.")
        dims = TIME, Dim("mel_bins", self.mel_bins)
        sounds = None if self._inherited else self._sounds()
        targets = text_feature("targets", sounds or self._vocabulary(training_samples, ["targets"]))
        if self.ngram_order:
            arpa = ngrams.arpa_of((x["targets"] for x in training_samples()), self.ngram_order)
            targets = dataclasses.replace(targets, arpa=arpa)
        return {
            "inputs": Feature(dims, "float32", role="input", audio=settings, kind="frames"),
            "targets": targets,
            NAME: NAME_FEATURE,
        }

    def _sounds(self) -> SoundVocabulary | None:
        return SoundVocabulary.read(self.lexicon) if self.lexicon else None

    def eval_metrics(self) -> Sequence[str]:
        return METRICS

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterator[Sample]:
        vocabulary = features["targets"].vocabulary
        if self.language and not isinstance(vocabulary, WhisperVocabulary):
            raise UserError("The option language is for fine-tuning Whisper.")
        for sample in samples:
            source = sample.get("inputs")
            stem = Path(source).stem if isinstance(source, str | os.PathLike) else ""
            row = {**sample, NAME: name_values(sample.get(NAME, stem))}
            if self.language and isinstance(vocabulary, WhisperVocabulary) and row.get("targets"):
                ids = [*vocabulary.prompt(self.language), *vocabulary.encode(row["targets"])]
                final = FinalIds([*ids, vocabulary.end_ids[0]])
                final.text, row["targets"] = row["targets"], final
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
