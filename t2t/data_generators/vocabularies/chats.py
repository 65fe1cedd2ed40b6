"""Chats: lists of messages, and the text that a model's template makes of them."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from t2t.data_generators.vocabularies import chat_worker, utf8
from t2t.errors import UserError, excerpt, import_extra, unknown_name

Messages = list[dict[str, str]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MOST_MESSAGES = 4096


def checked(messages: Any) -> Messages:
    """Each has a `role`, and a `content` that is text, or a list of parts that are."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= _MOST_MESSAGES:
        raise UserError(
            f"A chat is a list of 1 to {_MOST_MESSAGES:,} messages, unlike {excerpt(messages)}."
        )
    return [_message(each) for each in messages]


def _message(given: Any) -> dict[str, str]:
    fields = {str(k).lower(): x for k, x in given.items()} if isinstance(given, Mapping) else {}
    role, content = fields.get("role"), fields.get("content")
    if fields.get("tool_calls") or fields.get("function_call"):
        raise UserError("A message has tool calls, which t2t does not take.")
    if isinstance(content, list):
        parts = [x.get("text") if isinstance(x, Mapping) else None for x in content]
        content = "".join(map(str, parts)) if all(isinstance(x, str) for x in parts) else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError(f'A message has a "role", and text as its "content": {excerpt(given)}.')
    if role.strip().lower() not in _ROLES:
        raise unknown_name("role", role, _ROLES)
    utf8(content)
    return {"role": _ROLES[role.strip().lower()], "content": content}


class _Renderer:
    """The one process that renders templates. It is started again after one has killed it."""

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()
        atexit.register(self._close)

    def __call__(self, template: str, values: Mapping[str, Any]) -> str:
        with self._lock:
            line = ""
            try:
                line = self._ask(json.dumps([template, values, chat_worker.SECONDS]))
            finally:
                if not line.endswith("\n"):
                    self._close()
        late = {"error": f"it takes over {chat_worker.SECONDS} seconds"}
        answer = json.loads(line) if line.endswith("\n") else late
        if "error" in answer:
            raise UserError(f"The model's chat template fails: {answer['error'].rstrip('.')}.")
        return str(answer["text"])

    def _ask(self, question: str) -> str:
        if self._process is None:
            import_extra("jinja2", "pretrained")
            self._process = subprocess.Popen(
                [sys.executable, "-P", chat_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                text=True,
            )
        with contextlib.suppress(BrokenPipeError):
            print(question, file=self._process.stdin, flush=True)
        return str(self._process.stdout.readline())

    def _close(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()


render = _Renderer()
