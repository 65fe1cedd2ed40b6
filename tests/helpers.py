import dataclasses
import gzip
import itertools
import json
import random
import struct
import sys
import textwrap
from pathlib import Path

import numpy as np
import soundfile
import tensorflow as tf

import t2t
from t2t import registry
from t2t.data_generators.vocabularies import ClassLabels, TokenVocabulary
from t2t.dims import Dim
from t2t.distribute.placement import ONE_DEVICE
from t2t.features import Feature, Padded
from t2t.inference.input_reader import InputReader
from t2t.inference.predictor import Candidate
from t2t.models.decoding import Decoding
from t2t.models.model import build_model

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"

SIZES = "hidden_size=32,filter_size=48,num_heads=4,num_hidden_layers=1"
TINY = (
    f"{SIZES},batch_size=256,learning_rate_schedule=constant*linear_warmup,"
    "learning_rate_constant=0.01,learning_rate_warmup_steps=30"
)
NO_DROPOUT = "layer_prepostprocess_dropout=0,attention_dropout=0,relu_dropout=0"
COLOURS = {
    "red": "rot",
    "green": "grün",
    "blue": "blau",
    "white": "weiß",
    "black": "schwarz",
    "yellow": "gelb",
    "grey": "grau",
    "brown": "braun",
}


@dataclasses.dataclass
class Toy:
    folder: Path
    flags: list


def toy_pairs(count, seed="train"):
    generator = random.Random(seed)
    sources = [generator.choices(list(COLOURS), k=generator.randint(1, 6)) for _ in range(count)]
    return [(" ".join(words), " ".join(COLOURS[word] for word in words)) for words in sources]


def quick_run(path, steps=2, hparams="", **keywords):
    """Trains the tiny model through `t2t.train`, by default with no evaluation."""
    given = {"local_eval_frequency": 0, "verbosity": "error", "train_steps": steps} | keywords
    return t2t.train(path, hparams=[TINY, hparams], **given)


def write_tsv(path, pairs):
    path.write_text("source\ttarget\n" + "".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
    return path


def files_flags(folder, pairs=None, **options):
    """Flags for text2text_files, on a new training file if `pairs` is given."""
    if pairs is not None:
        options["train"] = str(write_tsv(folder / "train.tsv", pairs))
    bindings = [f"--gin_param=Text2TextFiles.{key} = {value!r}" for key, value in options.items()]
    return ["--problem=text2text_files", f"--data_dir={folder / 'data'}", *bindings]


USER_IMPORTS = """\
import gin
import numpy as np
import tensorflow as tf
from t2t import registry
from t2t.data_generators import text_problems
from t2t.data_generators.problem import DatasetSplit, Problem
from t2t.dims import BATCH, Dim
from t2t.features import Feature
from t2t.layers.dense import Dense
from t2t.layers.losses import Sum
from t2t.models.model import Model, Outputs
from t2t.models.t2t_model import T2TModel
from t2t.models.transformer import Transformer, transformer_tiny
from t2t.training.hooks import Hook
"""


def user_dir(folder, code):
    """Writes a user directory, and returns its flag. Names in it must be new to the process."""
    path = folder / "usr"
    path.mkdir(exist_ok=True)
    (path / "__init__.py").write_text(USER_IMPORTS + textwrap.dedent(code))
    return f"--t2t_usr_dir={path}"


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def write_mnist(folder, train=48, test=10):
    """Bright bars on black, whose row is their label. Returns the images and labels by part."""
    generator, parts = np.random.default_rng(0), {}
    for part, count in ("train", train), ("t10k", test):
        labels, images = generator.integers(0, 10, count), np.zeros([count, 28, 28], np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[2 * label : 2 * label + 8, generator.integers(8) :] = generator.integers(200, 256)
        write_idx(folder / f"{part}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{part}-labels-idx1-ubyte.gz", labels)
        parts[part] = images, labels
    return parts


def write_babi(tmp_dir, task=2, stories=20):
    folder = tmp_dir / "babi/tasks_1-20_v1-2/en-10k"
    folder.mkdir(parents=True, exist_ok=True)
    for part in "train", "test":
        lines = []
        for index in range(stories):
            first, second = (list(COLOURS)[(index + n) % 4] for n in (0, 1))
            lines += [
                f"1 Mary went to the {first} room.",
                f"2 Where is Mary? \t{first}\t1",
                f"3 John{index} moved to {second}.",
                f"4 Where is John{index}?\t{second}\t3",
            ]
        (folder / f"qa{task}_any-name_{part}.txt").write_text("\n".join(lines) + "\n")
    return folder


def tones(words, rate=8000, gap=0.1):
    """A fifth of a second of its own pitch for each colour, with silence around them."""
    time, silence = np.arange(rate // 5) / rate, np.zeros(int(gap * rate))
    pitches = (300 + 400 * list(COLOURS).index(word) for word in words)
    sounds = (np.r_[np.sin(2 * np.pi * pitch * time) / 2, silence] for pitch in pitches)
    return np.concatenate([silence, *sounds])


def write_fsdd(tmp_dir, takes=(0, 9, 10, 11)):
    folder = tmp_dir / "fsdd/recordings"
    folder.mkdir(parents=True)
    for speaker, digit, take in itertools.product("ab", range(3), takes):
        samples = tones([list(COLOURS)[digit]], gap=0)[: 1200 + 100 * digit + 10 * take]
        soundfile.write(folder / f"{digit}_{speaker}_{take}.wav", samples, 8000)
    return folder


def command(name, *flags):
    """The arguments that run a command in a process of its own."""
    return [sys.executable, "-m", f"t2t.bin.t2t_{name}", *map(str, flags)]


def read_records(data_dir, split):
    """Parses shards with TensorFlow's own reader and protobuf, and none of our code."""
    paths = sorted(map(str, Path(data_dir).glob(f"*-{split}-*-of-*")))
    examples = []
    for record in tf.data.TFRecordDataset(paths).as_numpy_iterator():
        fields = tf.train.Example.FromString(record).features.feature
        examples.append(
            {k: list(getattr(v, v.WhichOneof("kind")).value) for k, v in fields.items()}
        )
    return examples


def metrics_of(run, split):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def saved_steps(run):
    return sorted(int(path.stem.split("-")[1]) for path in run.glob("checkpoints/*.npz"))


def arrays_of(run, step=None, group="weights/"):
    """Reads a checkpoint with NumPy alone."""
    step = saved_steps(run)[-1] if step is None else step
    with np.load(run / f"checkpoints/model.ckpt-{step}.npz") as saved:
        return {
            k.removeprefix(group): saved[k] for k in saved if k.startswith(group) and k != "state"
        }


def assert_identical(first, second):
    assert first.keys() == second.keys() and first
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def text_features(vocab_size=12, inputs=True):
    vocabulary = TokenVocabulary([f"w{i}" for i in range(3, vocab_size)])
    roles = ["input", "target"] if inputs else ["target"]
    return {f"{r}s": Feature((Dim(f"{r}_time"),), vocabulary=vocabulary, role=r) for r in roles}


def label_features(classes=12, words=None):
    """With `words`, each position of the input is a sentence."""
    inputs = text_features()["inputs"]
    dims = (*inputs.dims, *([Dim("words", words)] if words else []))
    labels = ClassLabels([f"c{i}" for i in range(classes)])
    return {
        "inputs": dataclasses.replace(inputs, dims=dims),
        "targets": Feature((Dim("label", 1),), vocabulary=labels, role="target"),
    }


def image_features(height=6, width=7, channels=3):
    dims = Dim("height", height), Dim("width", width), Dim("channels", channels)
    return {"inputs": Feature(dims, role="input")}


def picture_features(*sizes, classes=12):
    names = ["frames", "height", "width", "channels"][-len(sizes) :]
    inputs = Feature(tuple(map(Dim, names, sizes)), "uint8", role="input")
    return label_features(classes) | {"inputs": inputs}


def speech_features(vocab_size=12):
    inputs = Feature((Dim("inputs_time"), Dim("mel_bins", 5)), "float32", role="input")
    return text_features(vocab_size) | {"inputs": inputs}


def make_model(
    overrides="",
    vocab_size=12,
    inputs=True,
    name="transformer",
    base=None,
    noise=0.1,
    features=None,
    placement=ONE_DEVICE,
    values=None,
):
    """A small model, with noise in its biases and norms so that they matter."""
    hparams = registry.hparams(base or "transformer_tiny").parse("" if base else SIZES)
    hparams.parse("precision=float32").parse(overrides).override(values or {})
    model = build_model(name, hparams, features or text_features(vocab_size, inputs), 0, placement)
    generator = np.random.default_rng(0)
    for parameter in model.parameters.values():
        if noise and len(parameter.dims) == 1:
            parameter.variable.assign_add(generator.normal(0, noise, parameter.variable.shape))
    return model


def random_rows(lengths, vocab_size=12, seed=0):
    generator = np.random.default_rng(seed)
    return [[*generator.integers(2, vocab_size, length - 1).tolist(), 1] for length in lengths]


def input_of(model, ids):
    """An image is noise that the ids seed. In speech, each id is a sound of six frames."""
    feature = model.features.get("inputs")
    if feature and feature.is_frames:
        return np.concatenate([np.random.default_rng(i).normal(size=[6, 5]) for i in ids])
    if feature and feature.is_media:
        return np.random.default_rng(ids).integers(0, 256, [dim.size for dim in feature.dims])
    return ids


def batch_of(model, inputs, targets):
    """A classifier's label is its target's first id."""
    rows = {"inputs": [input_of(model, row) for row in inputs], "targets": targets}
    if "targets" in model.features and not model.features["targets"].is_sequence:
        rows["targets"] = [row[:1] for row in targets]
    return {name: Padded.from_rows(rows[name], x.dtype) for name, x in model.features.items()}


def candidates(model, texts, options):
    """What `Predictor.n_best` would give for a model that is in no run."""
    decoding = Decoding(model)
    examples = [InputReader(model, decoding).source_unless_blank(x, options) for x in texts]
    found = decoding.decode(examples, options, range(len(texts)))
    return [[Candidate(each.text, each.score) for each in row] for row in found]


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
