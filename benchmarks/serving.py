"""Times `t2t-server` under concurrent clients, beside decoding the same lines from a file.

    python benchmarks/serving.py --run=DIR --source=FILE [--decode_hparams=...]

Each client sends one line at a time, on this machine. The decoder reads the lines from a pipe. The
two take turns, and the first round, with its start-up, is left out. Every reply is compared.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# The decoder sorts this many lines at a time, at its default batch size.
WINDOW = 1024


def command(name: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", f"t2t.bin.t2t_{name}", *flags]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "run", "source":
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--decode_hparams", default="")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    lines = (Path(given.source).read_text("utf-8").splitlines() * WINDOW)[:WINDOW]
    flags = f"--output_dir={given.run}", f"--decode_hparams={given.decode_hparams}"
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(
            command("decoder", *flags), stdin=pipe, stdout=pipe, encoding="utf-8"
        ) as decoder,
        subprocess.Popen(command("server", *flags, "--port=0"), stderr=pipe, text=True) as server,
    ):
        try:
            [port] = next(
                filter(None, (re.findall(r"Serving on .*:(\d+)/", x) for x in server.stderr or ()))
            )
            rounds, differing = [], 0
            for _ in range(1 + given.rounds):
                file_seconds, expected = from_file(decoder, lines)
                seconds, found = asyncio.run(from_server(int(port), lines, given.clients))
                differing += sum(a != b for a, b in zip(found, expected, strict=True))
                rounds.append((file_seconds, seconds))
        finally:
            server.terminate()
    file_seconds, seconds = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"From a file: {len(lines) / file_seconds:,.0f} lines/s")
    share = f"{file_seconds / seconds:.0%} of that"
    print(f"{given.clients} clients: {len(lines) / seconds:,.0f} lines/s, {share}")
    print(f"{differing} of {len(rounds) * len(lines):,} replies differ from the file's")


if __name__ == "__main__":
    main()
