"""Messages on a pipe: lengths, a JSON header and raw arrays. Nothing is pickled."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from t2t.errors import excerpt

# Names the pipes to a child, as `c2p_fd:5,p2c_fd:6`.
VARIABLE = "T2T_PIPES"

_MAGIC = b"t2t1"
_PREFIX = struct.Struct("<4sIQ")  # The magic, and the bytes of the header and of the arrays.
_MOST_HEADER_BYTES = 2**22
_MOST_ARRAY_BYTES = 2**28
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("uint8", "int16", "int32", "uint32", "int64", "float32", "float64")
}


class MessageError(ValueError):
    """Bytes that are not a message, or values that cannot be one."""


def encode(kind: str, fields: Mapping[str, Any]) -> bytes:
    """Each field is a NumPy array, or a value that JSON can hold."""
    values, arrays, parts = {}, [], []
    for name, value in fields.items():
        if not isinstance(value, np.ndarray):
            values[name] = value.item() if isinstance(value, np.generic) else value
        elif value.dtype.name not in _DTYPES:
            raise MessageError(f"{name} is {value.dtype}, and not one of {', '.join(_DTYPES)}")
        else:
            arrays.append([name, value.dtype.name, value.shape])
            parts.append(value.astype(_DTYPES[value.dtype.name], copy=False).tobytes())
    header = json.dumps({"kind": kind, "values": values, "arrays": arrays}).encode()
    sizes = len(header), sum(map(len, parts))
    _check_sizes(*sizes)
    return b"".join([_PREFIX.pack(_MAGIC, *sizes), header, *parts])


def decode(read: Callable[[int], bytes]) -> tuple[str, dict[str, Any]]:
    """The kind and the fields of the next message. `read` gives just that many bytes, or raises."""
    if (magic := read(len(_MAGIC))) != _MAGIC:
        raise MessageError(f"it starts with {excerpt(magic)}, and not {_MAGIC!r}")
    _, header_bytes, array_bytes = _PREFIX.unpack(magic + read(_PREFIX.size - len(magic)))
    _check_sizes(header_bytes, array_bytes)
    text, data, offset = read(header_bytes), read(array_bytes), 0
    try:
        header = json.loads(text)
        fields = {**header["values"]}
        for name, dtype, shape in header["arrays"]:
            if not all(isinstance(size, int) and size >= 0 for size in shape):
                raise ValueError
            array = np.frombuffer(data, _DTYPES[dtype], math.prod(shape), offset)
            fields[name], offset = array.reshape(shape).copy(), offset + array.nbytes
        if offset != len(data):
            raise ValueError
        return str(header["kind"]), fields
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise MessageError(f"its header does not describe it: {excerpt(text)}") from None


def _check_sizes(header: int, arrays: int) -> None:
    if header > _MOST_HEADER_BYTES or arrays > _MOST_ARRAY_BYTES:
        raise MessageError(
            f"it has {header:,} bytes of header and {arrays:,} of arrays, and the limits are "
            f"{_MOST_HEADER_BYTES:,} and {_MOST_ARRAY_BYTES:,}"
        )


def parse_config(text: str) -> dict[str, str]:
    """Reads `key:value,key:value`."""
    pairs = (part.partition(":") for part in text.split(",") if part.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}
