"""The files of a public checkpoint: a folder, or a repository of the hub at one commit."""

import json
import os
import re
from pathlib import Path
from typing import Any

from t2t.errors import UserError, excerpt, import_extra

# The most bytes of any file but weights. The largest tokenizers have 35 million.
_LARGEST = 2**28


class Files:
    """Fetches each file when it is first asked for.

    Attributes:
        revision: The commit, or nothing for a folder.
        kept: The contents of those that `read` has given.
    """

    def __init__(self, given: str) -> None:
        self.kept: dict[str, bytes] = {}
        folder = Path(given).expanduser()
        # A trainer's own directory may be named after the model that it starts from.
        is_output = (folder / "train.log").exists() and not (folder / "run.json").exists()
        self._folder = folder if folder.is_dir() and not is_output else None
        if self._folder and (folder / "run.json").exists():
            raise UserError(f"{given} is a run of t2t. Pass it as --warm_start_from.")
        if self._folder:
            self.name, self.revision = os.path.abspath(folder), ""
        else:
            self.name, _, self.revision = given.partition("@")
            if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
                raise UserError(
                    f"--pretrained={given} is neither a folder nor a name like google-t5/t5-small."
                )
        if not (config := self.path("config.json")):
            raise UserError(f"{given} has no config.json, so it is not a model of Transformers.")
        if not self._folder:  # The cache keeps each commit's files in a folder of that name.
            self.revision = config.parent.name

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def path(self, file: str) -> Path | None:
        """None if there is no such file."""
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", file):
            raise UserError(f"{self.name} names the file {excerpt(file)}, which is not its own.")
        if self._folder:
            return path if (path := self._folder / file).is_file() else None
        hub = import_extra("huggingface_hub", "pretrained")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision or None))
        except Exception as error:  # Those of its HTTP client have no other base.
            if message := self._failure(hub, error, file):
                raise UserError(message) from None
            return None

    def _failure(self, hub: Any, error: Exception, file: str) -> str:
        """Nothing, if the file is only absent."""
        errors, is_first = hub.errors, file == "config.json"
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((each.status_code for each in responses if each is not None), None)
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms on its page of the hub, and set HF_TOKEN "
                "to a token of that account."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision}."
        if isinstance(error, errors.RemoteEntryNotFoundError) or (status == 404 and not is_first):
            return ""
        if isinstance(error, errors.HFValidationError) or (is_first and status in (401, 403, 404)):
            return (
                f"There is no folder {self.name}, and the hub has no such model for you. Check "
                "the name, or if it is private, set HF_TOKEN."
            )
        if not isinstance(error, errors.LocalEntryNotFoundError):
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            return f"The download of {file} of {self.name} did not finish: {cause}. Try again."
        if not hub.is_offline_mode():
            answer = f"answers with status {status}" if status else "cannot be reached"
            return (
                f"The hub {answer}, and {file} of {self.name} is not among the saved files. Try "
                "again, or set HF_HUB_OFFLINE=1 to use only those."
            )
        return f"{self.name} has not been downloaded, and HF_HUB_OFFLINE is set." * is_first

    def read(self, file: str) -> bytes | None:
        if file not in self.kept and (path := self.path(file)):
            if path.stat().st_size > _LARGEST:
                raise UserError(f"{file} of {self.name} has over {_LARGEST:,} bytes.")
            self.kept[file] = path.read_bytes()
        return self.kept.get(file)

    def json(self, file: str, kind: type = dict) -> Any:
        """An empty one of its kind, if there is no such file."""
        data = self.read(file)
        try:
            value = kind() if data is None else json.loads(data)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{file} of {self.name} is damaged: {str(error).rstrip('.')}."
            ) from None
        if not isinstance(value, kind):
            raise UserError(f"{file} of {self.name} is damaged: it is {excerpt(value)}.")
        return value
