"""The contenders in continuing a text greedily. llama.cpp's is its own server, on loopback."""

import atexit
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import t2t
from benchmarks.speed import public
from benchmarks.speed.turns import CORES, Contender, Entry

# Its -dev chooses whether a BLAS library multiplies for a prompt.
_SETTINGS = "-fa on", "-fa off", "-fa on -dev none", "-fa off -dev none"


def contenders(run: str, theirs: str, text: str, prompt: int, new: int) -> list[Contender]:
    """The prompt is so many tokens from the start of the text."""
    tokenizer = public.tokenizer(theirs)
    given = [tokenizer.decode(tokenizer.encode(text).ids[:prompt]), new]
    return [Contender("t2t", "language:ours", [run, *given])] + [
        Contender(f"llama.cpp {each}", "language:llama", [theirs, *given, each])
        for each in _SETTINGS
    ]


def _facts(prompt: int, new: int, text: str) -> dict[str, Any]:
    return {"counts": [prompt, new], "note": f"{prompt} and {new} tokens: {text[:40]!r}"}


def ours(run: str, prompt: str, new: int) -> Entry:
    t2t.runtime.tune_for_command()
    model = t2t.load(run)
    given = {"precision": "int8", "beam_size": 1, "max_length": new, "min_length": new}

    def facts() -> dict[str, Any]:
        [found] = model.predict([prompt], **given)
        return _facts(len(found["input_ids"]), len(found["ids"]), found["text"])

    return lambda: model.decode([prompt], **given), facts


def llama(folder: str, prompt: str, new: int, settings: str) -> Entry:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {CORES} -c 1024 -np 1 --cache-ram 0 --offline"
    command = ["llama-server", "-m", f"{folder}/model.gguf", *flags.split(), *settings.split()]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    atexit.register(server.terminate)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    asked = {"prompt": prompt, "n_predict": new, "ignore_eos": True, "cache_prompt": False}
    body = json.dumps(asked | {"temperature": 0, "top_k": 1, "samplers": ["top_k"]})

    def complete() -> dict[str, Any]:
        while server.poll() is None:
            connection = http.client.HTTPConnection("127.0.0.1", port)
            try:
                connection.request("POST", "/completion", body)
                if (reply := connection.getresponse()).status != 503:  # It is still loading.
                    return json.load(reply)
            except ConnectionRefusedError:
                pass
            time.sleep(0.1)
        raise RuntimeError(f"This has ended: {' '.join(command)}")

    def facts() -> dict[str, Any]:
        found = complete()
        [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        counts = found["timings"]["prompt_n"], found["tokens_predicted"]
        return _facts(*counts, found["content"]) | {"peak_mb": int(peak) / 1e3}

    complete()
    return complete, facts
