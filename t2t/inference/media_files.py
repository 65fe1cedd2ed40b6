"""The files that lines of input name."""

import dataclasses
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from t2t.data_generators.media_files import media
from t2t.errors import BadFileError, UserError

_log = logging.getLogger(__name__)

Values = TypeVar("Values")


@dataclasses.dataclass
class MediaFiles:
    """A relative path starts at the working directory, or if nothing is there, at `folder`."""

    folder: str = ""
    skips_bad_files: bool = False
    _skipped: int = 0

    def read(self, line: str, reader: Callable[[Path], Values]) -> Values | None:
        """None for a file that is skipped."""
        path, beside = media.typed_path(line), media.typed_path(line, self.folder)
        if not os.path.exists(path) and os.path.exists(beside):
            path = beside
        try:
            return reader(Path(path))
        except BadFileError as error:
            if not self.skips_bad_files:
                raise UserError(f"{error} t2t-decoder --skip_bad_files skips it.") from None
            _log.warning("%s It is skipped.", error)
            self._skipped += 1
            return None

    def warn(self) -> None:
        if self._skipped:
            _log.warning("%d bad file(s) were skipped.", self._skipped)
        self._skipped = 0
