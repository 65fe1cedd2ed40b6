"""Times `t2t-server` under concurrent clients, beside decoding the same lines from a file.

Each client sends one line at a time, on this machine. The decoder reads the lines from a pipe. The
two take turns, and the first round, with its start-up, is left out. Every reply is compared.
"""

import asyncio
import json
import re
import statistics
import subprocess
import time
from collections.abc import Iterator

from benchmarks.speed.commands import command

# The decoder sorts this many lines at a time, at its default batch size.
WINDOW = 1024
CLIENTS = 64


def from_file(decoder: subprocess.Popen, lines: list[str]) -> tuple[float, list[str]]:
    assert decoder.stdin and decoder.stdout
    started = time.perf_counter()
    decoder.stdin.write("".join(f"{line}\n" for line in lines))
    decoder.stdin.flush()
    outputs = [decoder.stdout.readline().removesuffix("\n") for _ in lines]
    return time.perf_counter() - started, outputs


async def from_server(port: int, lines: list[str], clients: int) -> tuple[float, list[str]]:
    outputs = [""] * len(lines)

    async def client(work: Iterator[tuple[int, str]]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, line in work:
            body = json.dumps({"instances": [line]})
            head = (
                f"POST /v1/models/t2t:predict HTTP/1.1\r\nHost: t2t\r\nContent-Length: {len(body)}"
            )
            writer.write(f"{head}\r\n\r\n{body}".encode())
            [size] = re.findall(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            [outputs[index]] = json.loads(await reader.readexactly(int(size)))["predictions"]
        writer.close()

    started, work = time.perf_counter(), enumerate(lines)
    await asyncio.gather(*(client(work) for _ in range(clients)))
    return time.perf_counter() - started, outputs


def measure(run: str, lines: list[str], precision: str, count: int) -> None:
    lines = (lines * WINDOW)[:WINDOW]
    flags = f"--output_dir={run}", f"--decode_hparams=precision={precision}"
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(
            command("decoder", *flags, "--verbosity=error"),
            stdin=pipe,
            stdout=pipe,
            encoding="utf-8",
        ) as decoder,
        subprocess.Popen(command("server", *flags, "--port=0"), stderr=pipe, text=True) as server,
    ):
        try:
            [port] = next(
                filter(None, (re.findall(r"Serving on .*:(\d+)/", x) for x in server.stderr or ()))
            )
            rounds, differing = [], 0
            for _ in range(1 + count):
                file_seconds, expected = from_file(decoder, lines)
                seconds, found = asyncio.run(from_server(int(port), lines, CLIENTS))
                differing += sum(a != b for a, b in zip(found, expected, strict=True))
                rounds.append((file_seconds, seconds))
        finally:
            server.terminate()
    file_seconds, seconds = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"\nServing {run} in {precision}\n  From a file: {len(lines) / file_seconds:,.0f} lines/s"
    )
    share = f"{file_seconds / seconds:.0%} of that"
    print(f"  {CLIENTS} clients: {len(lines) / seconds:,.0f} lines/s, {share}")
    print(f"  {differing} of {len(rounds) * len(lines):,} replies differ from the file's")
