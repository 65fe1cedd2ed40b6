"""Video files to clips of pixels."""

import collections
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from t2t.data_generators.media_files import image_files
from t2t.errors import BadFileError, import_extra

_MOST_FRAMES = 100_000
_MOST_PIXELS = 2**26
_WIDEST_PIXEL = 8
# FFmpeg also knows playlists, which would have it open whatever files and addresses they name.
_ONLY_VIDEO = {
    "format_whitelist": "avi,mov,matroska,mpeg,mpegts,flv,ogg,asf,gif",
    "protocol_whitelist": "none",
}
_OPTIONS = {"container_options": _ONLY_VIDEO, "metadata_errors": "ignore"}
# Headers are often off by a frame or two.
_SLACK_FRAMES = 3


def read_video(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 of `shape`: [frames, height, width, 1 or 3 channels].

    The frames are spread evenly over the whole video, and each is fitted as an image is.
    """
    av = import_extra("av", "video")
    try:
        if not path.is_file() or not path.stat().st_size:
            raise ValueError("it is empty" if path.is_file() else "there is no such file")
        with path.open("rb") as file:
            with av.open(file, "r", **_OPTIONS) as container:
                count = _count_frames(container)
            file.seek(0)
            with av.open(file, "r", **_OPTIONS) as container:
                return _clip(container, count, shape)
    except (OSError, ValueError, av.FFmpegError) as error:
        is_foreign = isinstance(error, av.FFmpegError)
        cause = "it is damaged, or is not a video" if is_foreign else getattr(error, "strerror", 0)
        raise BadFileError(f"Cannot read the video {path}: {cause or error}.") from None


def _count_frames(container: Any) -> int:
    """Decodes nothing. Refuses a file that ends before its header says."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise ValueError("it has no pictures in a known coding")
    stream, count = container.streams.video[0], 0
    if stream.width * stream.height > _MOST_PIXELS:
        raise ValueError(f"its frames have more than {_MOST_PIXELS:,} pixels")
    start = end = 0.0
    for packet in container.demux():
        # A video that was trimmed without coding it again has packets that are never shown.
        is_shown = packet.size and packet.stream is stream and not packet.is_discard
        if is_shown and (count := count + 1) > _MOST_FRAMES:
            raise ValueError(f"it has more than {_MOST_FRAMES:,} frames")
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            start = min(start, time * packet.time_base)
            end = max(end, (time + (packet.duration or 0)) * packet.time_base)
    rate = float(stream.average_rate or 25)
    # FFmpeg shortens a cut AVI's duration to fit. An MP4's frames include trimmed ones.
    is_avi = container.format.name == "avi"
    declared = stream.frames / rate if is_avi else (container.duration or 0) / 1e6
    found = float(end - start)
    if not count or found < declared - _SLACK_FRAMES / rate:
        raise ValueError(f"it is cut short, at {found:.1f} of {declared:.1f} seconds")
    return count


def _clip(container: Any, count: int, shape: tuple[int, ...]) -> np.ndarray:
    wanted = collections.Counter((2 * i + 1) * count // (2 * shape[0]) for i in range(shape[0]))
    images: list[Image.Image] = []
    decoded, frame = 0, None
    aspect = float(container.streams.video[0].sample_aspect_ratio or 1)

    def small(frame: Any) -> Image.Image:
        image = _shown(frame, aspect)
        is_grey = shape[3] == 1 and image.mode != "RGBA"
        return image_files.scaled(image.convert("L") if is_grey else image, shape[1:])

    for decoded, frame in enumerate(container.decode(video=0), 1):
        if copies := wanted[decoded - 1]:
            images += [small(frame)] * copies
    if frame is None or decoded < count / 2:
        raise ValueError(f"only {decoded} of its {count} frames decode")
    images += [small(frame)] * (shape[0] - len(images))  # Some codings have packets with no frame.
    return np.stack([image_files.fitted(x, shape[1:]) for x in image_files.on_ground(images)])


def _shown(frame: Any, aspect: float) -> Image.Image:
    """As a player shows it. `aspect` is a pixel's width over its height."""
    has_alpha = frame.format.has_palette or any(x.is_alpha for x in frame.format.components)
    image = Image.fromarray(frame.to_ndarray(format="rgba")) if has_alpha else frame.to_image()
    if aspect != 1:
        image = image.resize(
            (max(round(image.width * min(aspect, _WIDEST_PIXEL)), 1), image.height)
        )
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # It takes (x, y) to (a x + c y, b x + d y), with y downwards.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a * d < b * c:
        image, a, b = ImageOps.mirror(image), -a, -b
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)
