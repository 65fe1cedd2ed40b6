"""Users' own recordings, with no Python."""

import os
from collections.abc import Iterator

from t2t import registry
from t2t.data_generators.media_files import media
from t2t.data_generators.own_files.file_problems import PairFilesProblem
from t2t.data_generators.problem import Sample
from t2t.data_generators.speech_problems import SpeechRecognitionProblem
from t2t.data_generators.writing import held_out


@registry.register_problem("speech_files")
class SpeechFiles(PairFilesProblem, SpeechRecognitionProblem):
    """Your own recordings: a TSV, CSV or JSON Lines file of paths and transcripts.

    Attributes:
        audio_dir: Where relative paths start. The default is the table's own folder.
    """

    approx_vocab_size = SpeechRecognitionProblem.approx_vocab_size
    audio_dir: str | None = None

    _folder_options = ("audio_dir",)
    _holds = "recordings"
    # The table is about a thousandth of the size of its filter banks.
    _shard_bytes = 2**16

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        folder = self.audio_dir or os.path.dirname(paths[0])
        for path, text in self._pairs(paths):
            source = media.typed_path(path, folder) if path.strip() else []
            yield {"inputs": source, "targets": " ".join(text.split())}

    def _place(self, sample: Sample) -> float:
        return held_out.place_of_file(sample["inputs"] or "")

    def _media_files(self) -> Iterator[str]:
        for option in self._entries:
            yield from filter(None, (sample["inputs"] for sample in self._read(option)))
