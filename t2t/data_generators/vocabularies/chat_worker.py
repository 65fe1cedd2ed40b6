"""Renders chat templates, as a program of its own: a line of JSON in, and one out.

A template is a stranger's code. Jinja's sandbox keeps it from files and from Python, and this
process's limits keep it from taking all the time or memory.
"""

import contextlib
import datetime
import functools
import json
import re
import resource
import signal
import sys
from typing import Any

SECONDS, BYTES, CHARACTERS = 10, 2**30, 2**24


def _raise(message: str) -> None:
    raise ValueError(message)


def _as_json(value: Any, ensure_ascii: bool = False, **how: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **how)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    from jinja2 import sandbox

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # These tags only mark the assistant's words.
    template = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration(?=\s*[-+]?%\})", r"\1endif", template)
    return environment.from_string(template)


def _answer(template: str, values: dict[str, Any]) -> dict[str, str]:
    try:
        if len(text := _compiled(template).render(values)) > CHARACTERS:
            return {"error": f"it gives over {CHARACTERS:,} characters"}
        return {"text": text}
    except MemoryError:
        return {"error": f"it takes over {BYTES // 2**30} GiB"}
    except Exception as error:
        return {"error": str(error)[:300] or type(error).__name__}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    for line in sys.stdin:
        template, values, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        answer = _answer(template, values)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
