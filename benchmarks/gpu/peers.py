"""Times PyTorch at the same sizes. It needs neither t2t nor TensorFlow."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch

from benchmarks.gpu import cases
from benchmarks.speed.torch_transformer import Transformer

Work = Callable[[], object]


def _step(sizes: tuple[int, ...], device: str, compiles: bool) -> Work:
    layers, hidden, inner, heads, vocab, batch, length = sizes
    model = Transformer(layers, hidden, inner, heads, vocab, length).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.997), 1e-9, fused=True)
    forward = torch.compile(model, dynamic=False) if compiles else model
    ids = torch.randint(3, vocab, [2, batch, length])

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = forward(*ids.to(device))
        loss.backward()
        optimizer.step()

    return step


def _ctc(frames: int, device: str) -> Work:
    logits = torch.randn([frames, cases.ROWS, cases.CLASSES], device=device, requires_grad=True)
    labels = torch.randint(1, cases.CLASSES, [cases.ROWS, frames // 5], device=device)
    lengths = [frames] * cases.ROWS, [frames // 5] * cases.ROWS
    return lambda: torch.nn.functional.ctc_loss(logits.log_softmax(2), labels, *lengths).backward()


def _lstm(frames: int, device: str) -> Work:
    layer = torch.nn.LSTM(cases.UNITS, cases.UNITS).to(device)
    x = torch.randn([frames, cases.ROWS, cases.UNITS], device=device, requires_grad=True)
    return lambda: layer(x)[0].sum().backward()


def _works(device: str, small: bool) -> Iterator[tuple[str, str, Work]]:
    for name, sizes in cases.steps(small).items():
        for mode in ("eager",) if small else ("eager", "compiled"):
            yield name, mode, _step(sizes, device, mode == "compiled")
    for frames in cases.frames(small):
        yield f"CTC {frames}", "eager", _ctc(frames, device)
        yield f"LSTM {2 * frames // 5}", "eager", _lstm(2 * frames // 5, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--json", action="store_true")
    given, found = parser.parse_args(), dict[str, dict[str, float]]()
    wait = getattr(torch, given.device).synchronize
    for name, mode, work in _works(given.device, given.small):
        seconds = cases.median_seconds(lambda: (work(), wait()))  # noqa: B023
        found.setdefault(name, {})[mode] = seconds
        if not given.json:
            print(f"{name:<22}PyTorch {torch.__version__} {mode}: {1e3 * seconds:.2f} ms")
    if given.json:
        print(json.dumps(found))


if __name__ == "__main__":
    main()
