import dataclasses
import json
import random
import sys
import textwrap
from pathlib import Path

import numpy as np
import tensorflow as tf

from t2t import registry
from t2t.data_generators.vocabularies import TokenVocabulary
from t2t.dims import Dim
from t2t.features import Feature, Padded
from t2t.models.model import build_model

ROOT = Path(__file__).parents[1]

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


def make_model(overrides="", vocab_size=12, inputs=True, name="transformer", base=None, noise=0.1):
    """A small model, with noise in its biases and norms so that they matter."""
    hparams = registry.hparams(base or "transformer_tiny").parse("" if base else SIZES)
    hparams.parse("precision=float32").parse(overrides)
    model = build_model(name, hparams, text_features(vocab_size, inputs))
    generator = np.random.default_rng(0)
    for parameter in model.parameters.values():
        if len(parameter.dims) == 1:
            parameter.variable.assign_add(generator.normal(0, noise, parameter.variable.shape))
    return model


def random_rows(lengths, vocab_size=12, seed=0):
    generator = np.random.default_rng(seed)
    return [[*generator.integers(2, vocab_size, length - 1).tolist(), 1] for length in lengths]


def batch_of(model, inputs, targets):
    rows = {"inputs": inputs, "targets": targets}
    return {name: Padded.from_rows(rows[name]) for name in model.features}


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
