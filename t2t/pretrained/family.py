"""What a family of checkpoints is: a table from its config to hparams, and one of weight names."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from t2t.errors import UserError, excerpt

Config = Mapping[str, Any]

_LEAVES = {"kernel": "weight", "bias": "bias", "scale": "weight", "table": "weight"}
_BLOCK = re.compile(r"(encoder|decoder)/layer_([0-9]+)/(.*)")
_FEED_FORWARDS = {
    ("relu", False): "dense_relu_dense",
    ("gelu", False): "dense_gelu_dense",
    ("gelu_new", False): "dense_gelu_tanh_dense",
    ("silu", False): "dense_silu_dense",
    ("gelu_new", True): "geglu",
    ("silu", True): "swiglu",
}
_SAME = {"gelu_pytorch_tanh": "gelu_new", "swish": "silu"}
POST_NORM = {"layer_preprocess_sequence": "none", "layer_postprocess_sequence": "dan"}


class Weight(NamedTuple):
    """Where one of our variables is stored, and the edits on the way, each of which can be undone.

    Attributes:
        names: Any of these holds it. One outside the base model starts with a slash.
        third: Which third of the last axis is ours, if it holds a query, a key and a value.
        skipped: So many of its first rows are never read.
        unread: So many of its last are not.
        as_row: It has so many more axes before ours, of size 1.
        has_aliases: Its names are spellings of one, and an export writes only the first.
        divisor: Ours is theirs over this.
        made: Makes it for a shape, if it is not stored.
    """

    names: tuple[str, ...]
    transposed: bool = False
    third: int | None = None
    skipped: int = 0
    unread: int = 0
    as_row: int = 0
    has_aliases: bool = False
    divisor: float = 1
    made: Callable[[tuple[int, ...]], np.ndarray] | None = None

    def their_shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        shape = [self.skipped + ours[0] + self.unread, *ours[1:]]
        shape[-1] *= 1 if self.third is None else 3
        return (*[1] * self.as_row, *(reversed(shape) if self.transposed else shape))

    def ours(self, x: np.ndarray) -> np.ndarray:
        x = x[(0,) * self.as_row] if self.as_row else x.T if self.transposed else x
        x = x[self.skipped : len(x) - self.unread]
        x = x if self.third is None else np.split(x, 3, -1)[self.third]
        return np.ascontiguousarray(x if self.divisor == 1 else x / np.float32(self.divisor))

    def theirs(self, x: np.ndarray) -> np.ndarray:
        """Thirds are still to be joined."""
        padding = [(self.skipped, self.unread), *[(0, 0)] * (x.ndim - 1)]
        x = np.pad(x * np.float32(self.divisor), padding)
        return np.ascontiguousarray((x.T if self.transposed else x)[(None,) * self.as_row])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """The checkpoints of one `model_type`.

    Attributes:
        kind: "seq2seq", "language model", "encoder", "speech to text" or "ctc".
        classes: What its classes in Transformers start with.
        defaults: For what a config leaves out.
        only: The one value of each of these keys that t2t can honour.
        hparams: From a config with its defaults.
        rate: The learning rate that suits fine-tuning.
        prefix: Of the base model's weights.
        block: What the names in a block start with. It may use {stack} and {n}.
        parts: By the path of a layer within a block, its name there.
        layers: By the path of each other layer, its name.
        odd: Gives the `Weight` of a path for a config and the usual one, where they differ.
        spare: Matches the weights that valid files hold and nothing reads.
    """

    kind: str
    classes: str
    defaults: Config
    only: Config = dataclasses.field(default_factory=dict)
    hparams: Callable[[Config], dict[str, Any]]
    rate: float
    prefix: str
    block: str
    parts: Mapping[str, str]
    layers: Mapping[str, str]
    odd: Callable[[str, Config, Weight], Weight] = lambda path, config, weight: weight
    spare: str = ""

    def weights(self, paths: Iterable[str], config: Config) -> dict[str, Weight]:
        paths = list(paths)
        found = {path: self._usual(path) for path in paths}
        # A table that several layers share may be stored under the name of any.
        for layer in "input_embedding", "embedding":
            if (path := f"{layer}/table") in found:
                found[path] = Weight(self.table_names(layer, config, paths))
        return {path: self.odd(path, config, weight) for path, weight in found.items()}

    def table_names(self, layer: str, config: Config, paths: Iterable[str]) -> tuple[str, ...]:
        """`paths` says which of the tables stand apart."""
        if self.kind == "encoder":
            return (f"{self.layers[layer]}.weight",)
        tables = [x for x in ("input_embedding", "head") if f"{x}/table" not in paths]
        sharing = [layer, "shared", *(tables if layer == "embedding" else [])]
        if not config.get("share_encoder_decoder_embeddings", True):
            sharing.remove("shared")
        return tuple(f"{self.layers[x]}.weight" for x in sharing if x in self.layers)

    def _usual(self, path: str) -> Weight:
        layer, _, leaf = path.rpartition("/")
        if in_block := _BLOCK.fullmatch(layer):
            stack, n, part = in_block.groups()
            name = (self.block + self.parts[part]).format(stack=stack, n=n)
        else:
            name = self.layers.get(layer, layer)
        return Weight((f"{name}.{_LEAVES.get(leaf, 'weight')}",), transposed=leaf == "kernel")


def in_attention(ours: str, names: str, start: str = "") -> dict[str, str]:
    """`names` are those of its query, key, value and output, with spaces between."""
    pairs = zip(("query", "key", "value", "output"), names.split(), strict=True)
    return {f"{ours}/{part}": start + name for part, name in pairs}


def feed_forward(config: Config, key: str, name: str = "", gated: bool = False) -> str:
    """The `ffn_layer` for the activation that a key of the config names."""
    name = name or config[key]
    if (kind := (_SAME.get(name, name), gated)) not in _FEED_FORWARDS:
        raise unsupported(key, config[key])
    return _FEED_FORWARDS[kind]


def unsupported(key: str, value: Any, file: str = "config.json") -> UserError:
    return UserError(f"{file} has {key} = {excerpt(value)}, which t2t does not support.")
