"""Speech beside its peers, and on long recordings. See the Speech part of docs/results.md.

    python benchmarks/speech.py whisper RUN CONVERTED --data=DIR
    python benchmarks/speech.py long RUN --data=DIR
    python benchmarks/speech.py transducer

RUN is an imported checkpoint, and CONVERTED the same from ct2-transformers-converter. DIR holds
`librivox` and `librispeech`.
"""

import argparse
import functools
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

import t2t
from t2t import runtime
from t2t.metrics import transcripts

RATE = 16000


def utterances(data: Path) -> list[tuple[Path, str]]:
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (data / "librivox/transcription").read_text())
    found = [(data / f"librivox/{name}.wav", text) for text, name in lines]
    for table in data.glob("librispeech/**/*.trans.txt"):
        rows = (line.split(" ", 1) for line in table.read_text().splitlines())
        found += [(table.with_name(f"{name}.flac"), text) for name, text in rows]
    return found


def in_turns(contenders: dict, turns: int) -> None:
    """After one call of each that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    for name, each in times.items():
        print(f"{name}: {1000 * statistics.median(each[1:]):,.0f} ms", flush=True)


def wer(outputs: list[str], references: list[str]) -> str:
    return f"{transcripts.errors(['wer'], outputs, references, normalizes=True)['wer']:.2%}"


def whisper(flags: argparse.Namespace) -> None:
    """From files to text, in int8. CTranslate2 gets its frames from t2t's front end."""
    import ctranslate2

    from t2t.search.options import DecodeOptions

    model, (paths, texts) = t2t.load(flags.run), zip(*utterances(flags.data), strict=True)
    peer = ctranslate2.models.Whisper(flags.converted, compute_type="int8", intra_threads=2)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    found, vocabulary = dict[str, list[str]](), model.model.vocabulary_of("targets")

    def theirs(beam: int, size: int) -> None:
        rows = [model.reader.of_file(x, DecodeOptions.create())["inputs"] for x in paths]
        frames = np.stack([np.pad(x, [(0, 3000 - len(x)), (0, 0)], "edge").T for x in rows])
        found["CTranslate2"] = []
        for some in np.split(np.ascontiguousarray(frames), range(size, len(rows), size)):
            given = ctranslate2.StorageView.from_array(some)
            for each in peer.generate(given, [prompt] * len(some), beam_size=beam):
                found["CTranslate2"].append(vocabulary.decode(each.sequences_ids[0]))

    def ours(beam: int) -> None:
        search = {"beam_size": beam, "early_stopping": True}
        found["t2t"] = model.decode(paths, language="en", precision="int8", **search)

    for beam in 1, 5:
        contenders = {f"t2t, beam {beam}": functools.partial(ours, beam)}
        for size in 1, len(paths):
            contenders[f"CTranslate2, batches of {size}"] = functools.partial(theirs, beam, size)
        in_turns(contenders, flags.turns)
        print({name: wer(each, list(texts)) for name, each in found.items()})


def long(flags: argparse.Namespace) -> None:
    """The utterances in random order, with gaps of 0.3 to 1 second."""
    model, every, random = t2t.load(flags.run), utterances(flags.data), np.random.default_rng(0)
    singly = model.decode([str(path) for path, _ in every], precision="int8")
    for minutes in flags.minutes:
        chosen: list[int] = []
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with soundfile.SoundFile(file.name, "w", RATE, 1) as sound:
                while sound.frames < minutes * 60 * RATE:
                    for index in random.permutation(len(every)):
                        chosen.append(index)
                        sound.write(soundfile.read(every[index][0])[0])
                        sound.write(np.zeros(int(random.uniform(0.3, 1) * RATE)))
            start, [whole] = time.perf_counter(), model.decode([file.name], precision="int8")
        said = [every[index][1] for index in chosen]
        print(
            f"{minutes} minutes in {time.perf_counter() - start:.0f} s: "
            f"{wer([whole], [' '.join(said)])} joined, "
            f"{wer([singly[i] for i in chosen], said)} singly. "
            f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB.",
            flush=True,
        )


def transducer(flags: argparse.Namespace) -> None:
    """Forward and backward. The plain one sweeps the diagonals of the table in one graph."""
    runtime.import_tensorflow()
    import tensorflow as tf

    from t2t import ops

    batch, frames, count, classes, width = 8, 200, 50, 256, 256
    labels = tf.random.uniform([batch, count], 1, classes, tf.int32)
    lengths = [frames] * batch, [count] * batch

    def plain(logits: tf.Tensor) -> tf.Tensor:
        following = tf.tile(tf.pad(labels, [[0, 0], [0, 1]])[:, None], [1, frames, 1])
        log_probs, columns = tf.nn.log_softmax(logits), np.arange(count + 1)
        steps = tf.stack([log_probs[..., 0], tf.gather(log_probs, following, batch_dims=3)], 3)
        rows = np.arange(frames + count)[:, None] - columns
        places = np.clip(rows, 0, frames - 1) * (count + 1) + columns
        skewed = tf.gather(tf.reshape(steps, [batch, -1, 2]), places, axis=1)
        skewed = tf.where(((rows >= 0) & (rows < frames))[..., None], skewed, -1e9)

        def step(sums: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
            moved = tf.pad((sums + own[..., 1])[:, :-1], [[0, 0], [1, 0]], constant_values=-1e9)
            return tf.reduce_logsumexp([sums + own[..., 0], moved], 0)

        first = tf.one_hot([0] * batch, count + 1, 0.0, -1e9)
        return -tf.foldl(step, tf.transpose(skewed, [1, 0, 2, 3]), first)[:, -1]

    def joint(a: tf.Tensor, b: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return plain(tf.tensordot(tf.tanh(a[:, :, None] + b[:, None]), kernel, 1) + bias)

    def timed(loss_of: Callable, shapes: list[list[int]]) -> Callable:
        given = [tf.random.stateless_normal(x, [i, 0]) / 4 for i, x in enumerate(shapes)]

        @tf.function(autograph=False)
        def run(given: list[tf.Tensor]) -> tuple:
            return (loss := loss_of(*given)), tf.gradients(loss, given)

        return lambda: run(given)

    table = [[batch, frames, count + 1, classes]]
    parts = [[batch, frames, width], [batch, count + 1, width], [width, classes], [classes]]
    in_pieces = functools.partial(
        ops.transducer_joint_loss, labels=labels, frame_lengths=lengths[0], label_lengths=lengths[1]
    )
    pairs: dict[str, tuple] = {
        "from logits": (lambda x: ops.transducer_loss(x, labels, *lengths), plain, table),
        "with the joint": (
            in_pieces,
            joint,
            parts,
        ),
    }
    for name, (ours, theirs, shapes) in pairs.items():
        both = {f"t2t {name}": timed(ours, shapes), f"TensorFlow {name}": timed(theirs, shapes)}
        for a, b in zip(*(tf.nest.flatten(each()) for each in both.values()), strict=True):
            np.testing.assert_allclose(a, b, atol=5e-3 * np.abs(b).max())
        in_turns(both, flags.turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["whisper", "long", "transducer"])
    parser.add_argument("run", nargs="?")
    parser.add_argument("converted", nargs="?")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--minutes", type=int, nargs="+", default=[10, 60])
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    {"whisper": whisper, "long": long, "transducer": transducer}[given.what](given)
