"""Users' own recordings, with no Python."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from t2t import registry
from t2t.data_generators import tables
from t2t.data_generators.media_files import media
from t2t.data_generators.own_files import utterance_lists
from t2t.data_generators.own_files.file_problems import PairFilesProblem
from t2t.data_generators.problem import Sample
from t2t.data_generators.speech_problems import SpeechRecognitionProblem
from t2t.data_generators.tables.table_file import TableFile
from t2t.data_generators.writing import held_out


@registry.register_problem("speech_files")
class SpeechFiles(PairFilesProblem, SpeechRecognitionProblem):
    """Your own recordings: a table of paths and transcripts, a manifest, or a Kaldi directory.

    Attributes:
        audio_dir: Where relative paths start. The default is the table's own folder.
    """

    approx_vocab_size = SpeechRecognitionProblem.approx_vocab_size
    audio_dir: str | None = None

    _file_options = (*PairFilesProblem._file_options, "lexicon")
    _folder_options = ("audio_dir",)
    _holds = "recordings"
    # The table is about a thousandth of the size of its filter banks.
    _shard_bytes = 2**16

    def _list_files(self) -> None:
        super()._list_files()
        self.train, self.dev, self.test = (
            [each for path in paths for each in utterance_lists.files_of(path)]
            for paths in (self.train, self.dev, self.test)
        )

    def _groups(self, option: str) -> list[list[str]]:
        paths = [path for entry in self._entries.get(option, []) for side in entry for path in side]
        return [[x] for x in paths] if any(map(os.path.isdir, paths)) else super()._groups(option)

    def _samples(self, paths: list[str]) -> Iterator[Sample]:
        for sample in self._listed(paths):
            yield {**sample, "targets": " ".join(sample["targets"].split())}

    def _listed(self, paths: list[str]) -> Iterable[Sample]:
        folder, options = self.audio_dir or os.path.dirname(paths[0]), self._table_options()
        if os.path.isdir(paths[0]):
            return utterance_lists.from_kaldi(Path(paths[0]), self.audio_dir, self.encoding)
        if utterance_lists.has_offsets(table := TableFile(Path(paths[0]), options)):
            return utterance_lists.from_manifest(table, folder)
        pairs = None
        if not paths[1:] and "client_id" in next(table.lines(), "").split("\t"):
            # Common Voice quotes nothing, and has its recordings in a folder beside the table.
            clips = os.path.join(folder, "clips")
            folder = clips if os.path.isdir(clips) else folder
            pairs = tables.read_pairs(
                paths[0], dataclasses.replace(options, quoted=bool(self.quoted))
            )
        return (
            {"inputs": media.typed_path(path, folder) if path.strip() else [], "targets": text}
            for path, text in pairs or self._pairs(paths)
        )

    def _place(self, sample: Sample) -> float:
        if isinstance(clip := sample["inputs"], media.Clip):
            return held_out.place_of((os.path.basename(clip.path), clip.start))
        return held_out.place_of_file(clip or "")

    def _media_files(self) -> Iterator[str]:
        for option in self._entries:
            sources = (sample["inputs"] for sample in self._read(option))
            yield from filter(None, (getattr(each, "path", each) for each in sources))
