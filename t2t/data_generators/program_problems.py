"""Problems whose samples come from another program, such as RASR."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t2t import registry
from t2t.bridge import process
from t2t.data_generators import speech_problems
from t2t.data_generators.own_files.file_problems import outside_dev
from t2t.data_generators.problem import DatasetSplit, Problem, Sample
from t2t.data_generators.text_problems import Samples, Text2TextProblem, VocabType, text_feature
from t2t.dims import Dim
from t2t.errors import UserError, excerpt
from t2t.features import ALIGNMENT, ALIGNMENT_WEIGHTS, NAME, Feature, Features

__all__ = ["ProgramProblem"]


class ProgramProblem(Problem):
    """Supplies the samples of any Problem, from a command for each split. List it first.

    A command may be run several times. With none for dev, training samples are held out.

    Attributes:
        timeout_secs: The longest wait for a sample.

    Args:
        train: The command that feeds the training samples.
        dev: The same for the dev set, or None.
        test: The same for the test set, or None.
    """

    is_generate_per_split = True
    timeout_secs: int = 600
    train_shards: int = 10

    # A data directory may come from anyone, so a command that it names is never run.
    _remembers_options = False
    _more_words: Sequence[str] = ()

    def __init__(
        self,
        train: process.Command,
        dev: process.Command | None = None,
        test: process.Command | None = None,
    ) -> None:
        given = {DatasetSplit.TRAIN: train, DatasetSplit.EVAL: dev, DatasetSplit.TEST: test}
        self._commands = {
            split: [*process.words_of(command), *self._more_words]
            for split, command in given.items()
            if command or split == DatasetSplit.TRAIN
        }

    @property
    def dataset_splits(self) -> Sequence[Mapping[str, Any]]:  # type: ignore[override]
        shards = {DatasetSplit.TRAIN: self.train_shards, DatasetSplit.EVAL: 1}
        return [
            {"split": split, "shards": shards.get(split, 1)} for split in shards | self._commands
        ]

    def generate_samples(self, data_dir: str, tmp_dir: str, dataset_split: str) -> Iterator[Sample]:
        if dataset_split == DatasetSplit.TEST or DatasetSplit.EVAL in self._commands:
            yield from self._samples(dataset_split)
        else:
            yield from outside_dev(self, lambda: self._samples(DatasetSplit.TRAIN), dataset_split)

    def _samples(self, split: str) -> Iterator[Sample]:
        option = f"{type(self).__name__}.timeout_secs"
        with process.Child(self._commands[split], self.timeout_secs, option) as child:
            while (message := child.receive("sample", "end"))[0] == "sample":
                yield message[1]
            child.finish()


@registry.register_problem
class SpeechProgram(ProgramProblem, Text2TextProblem):
    """Frames of features from a program, with transcripts, alignments, both or neither.

    The first sample shows which, and how wide a frame is.
    """

    vocab_type = VocabType.CHARACTER
    approx_vocab_size = 2**10

    def features(self, training_samples: Samples) -> Features:
        first = next(iter(training_samples()), {})
        if not isinstance(frames := first.get("inputs"), np.ndarray) or frames.ndim != 2:
            raise UserError(
                f"{self.name} needs samples whose inputs are an array of [frames, features], but "
                f"the first is {excerpt(first, 200)}."
            )
        time = speech_problems.TIME
        features = {
            "inputs": Feature(
                (time, Dim("features", frames.shape[1])), "float32", role="input", kind="frames"
            ),
            NAME: speech_problems.NAME_FEATURE,
        }
        if "targets" in first:
            vocabulary = self._vocabulary(training_samples, ["targets"])
            features["targets"] = text_feature("targets", vocabulary)
        for name, dtype in (ALIGNMENT, "int64"), (ALIGNMENT_WEIGHTS, "float32"):
            if name in first:
                choices = (Dim("choices", size) for size in np.shape(first[name])[1:2])
                features[name] = Feature((time, *choices), dtype, kind="numbers")
        return features

    def eval_metrics(self) -> Sequence[str]:
        return speech_problems.METRICS

    def _rows(self, samples: Iterable[Sample], features: Features, split: str) -> Iterator[Sample]:
        return ({**x, NAME: speech_problems.name_values(x.get(NAME, ""))} for x in samples)


@registry.register_problem
class SpeechRasr(SpeechProgram):
    """The segments of a RASR corpus. Each command starts RASR's nn-trainer with its config."""

    _more_words = process.RASR_DATA
