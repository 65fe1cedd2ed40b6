"""A checkpoint's safetensors files, read one tensor at a time. No pickle is ever opened."""

import re
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np

from t2t.errors import UserError, import_extra
from t2t.pretrained.hub import Files

WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "F16", "BF16", "F64")


class Tensors:
    """Their names are today's, and lack the base model's prefix."""

    def __init__(self, files: Files, prefix: str) -> None:
        self._owner, self._places = files.name, dict[str, tuple[Any, str]]()
        shards = [WHOLE] if files.path(WHOLE) else files.json(_INDEX).get("weight_map", {}).values()
        files.kept.pop(_INDEX, None)
        if not shards:
            raise UserError(
                f"{files.name} has no {WHOLE}. Weights in a .bin file are a pickle, which can run "
                "code, so t2t never opens one. If you trust it, load it in Transformers, and "
                "write it again with save_pretrained."
            )
        for opened in (_opened(files, name) for name in sorted(set(shards))):
            for stored in opened.keys():  # noqa: SIM118 (it is no dict)
                name = re.sub(r"(?<=LayerNorm\.)gamma$", "weight", stored.removeprefix(prefix))
                name = re.sub(r"(?<=LayerNorm\.)beta$", "bias", name)
                if name in self._places:
                    raise UserError(f"{files.name} has the weight {name} twice.")
                self._places[name] = opened, stored
        self.names = self._places.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        opened, stored = self._places[name]
        if (dtype := (part := opened.get_slice(stored)).get_dtype()) not in _FLOATS:
            raise UserError(f"{stored} of {self._owner} is {dtype}, and t2t reads only floats.")
        return tuple(part.get_shape())

    def read(self, name: str) -> np.ndarray:
        opened, stored = self._places[name]
        array = opened.get_tensor(stored).astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise UserError(f"{stored} of {self._owner} is NaN or infinite.")
        return array

    def are_equal(self, first: str, second: str) -> bool:
        if first == second or self.shape(first) != self.shape(second):
            return first == second
        return np.array_equal(self.read(first), self.read(second))


def _opened(files: Files, name: str) -> Any:
    safetensors = import_extra("safetensors", "pretrained")
    if not name.endswith(".safetensors") or not (path := files.path(name)):
        raise UserError(f"{files.name} has no safetensors file {name}, which {_INDEX} lists.")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged or cut short: {error}. Fetch it again.") from None
