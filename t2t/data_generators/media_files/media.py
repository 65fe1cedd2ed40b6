"""The values of a feature, from a file of its kind."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from t2t.data_generators import audio
from t2t.data_generators.media_files import image_files, spool, video
from t2t.data_generators.writing import opened_files
from t2t.errors import BadFileError
from t2t.features import Feature

_MOST_ARRAY_BYTES = 2**30


class Clip(NamedTuple):
    """A part of a recording, in seconds. With no end it is all the rest."""

    path: str
    start: float
    end: float | None


class Played(NamedTuple):
    """A recording at another speed, as on a tape."""

    recording: str | os.PathLike[str] | audio.Waveform | Clip
    speed: float


def is_source(value: Any, feature: Feature) -> bool:
    """Whether a sample's value is for `values_of`."""
    if feature.audio and isinstance(value, audio.Waveform | Played | Clip):
        return True
    if feature.is_image and isinstance(value, np.ndarray) and value.dtype == np.uint8:
        return value.ndim in (2, 3) and value.shape[2:] in ((), (1,), (3,), (4,)) and value.size > 0
    return isinstance(value, str | os.PathLike) and feature.is_media


def values_of(source: Any, feature: Feature) -> np.ndarray:
    """Any kind of feature may come from a `.npy` file that has its shape."""
    source, speed = source if isinstance(source, Played) else (source, 1)
    shape = tuple(dim.size or 0 for dim in feature.dims)
    if isinstance(source, np.ndarray):
        return source if source.shape == shape else image_files.fitted_pixels(source, shape)
    if isinstance(source, Clip) and feature.audio:
        opened_files.note(path := Path(source.path))
        source = spool.part_of(path, feature.audio.channel, source.start, source.end)
    if not isinstance(source, audio.Waveform):
        opened_files.note(path := Path(source))
        has_pixels = feature.dtype != "float32" and shape[-1] in (1, 3)
        if path.suffix.lower() == ".npy" or not (feature.audio or has_pixels):
            return _read_array(path, feature)
        if feature.is_image:
            return image_files.read_image(path, shape, fit=True)
        if feature.kind == "video":
            return video.read_video(path, shape)
        source = audio.read_audio(path, feature.audio.channel if feature.audio else None)
    assert feature.audio
    return audio.filter_banks(source._replace(rate=source.rate * speed), feature.audio, shape[1])


def _read_array(path: Path, feature: Feature) -> np.ndarray:
    sizes = [dim.size for dim in feature.dims]
    try:
        array = np.lib.format.open_memmap(path, "r")  # This refuses pickles, and reads no values.
        fits = array.ndim == len(sizes) and all(
            n and size in (None, n) for size, n in zip(sizes, array.shape, strict=True)
        )
        is_float = feature.dtype == "float32"
        if not fits or not (array.dtype.kind == "f" if is_float else array.dtype == np.uint8):
            raise ValueError(
                f"it holds {array.dtype} {list(array.shape)}, and the model takes "
                f"{'floats' if is_float else 'uint8'} {sizes}"
            )
        if array.nbytes > _MOST_ARRAY_BYTES:
            raise ValueError(f"it has more than {_MOST_ARRAY_BYTES:,} bytes")
        if not np.isfinite(values := np.array(array, feature.dtype)).all():
            raise ValueError("it has values that are not finite")
    except (OSError, ValueError, EOFError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadFileError(f"Cannot read {path} as a .npy array: {cause}.") from None
    return values


def typed_path(text: str, folder: str | os.PathLike[str] = "") -> str:
    """A path as a person lists it: perhaps from `~`, or as Windows copies it, in quotes."""
    text = text.strip()
    text = text[1:-1] if len(text) > 2 and text[0] == text[-1] == '"' else text
    path = os.path.join(folder, os.path.expanduser(text))
    if "\\" in text and not os.path.exists(path):
        return os.path.join(folder, text.replace("\\", "/"))
    return path
