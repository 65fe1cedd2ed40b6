"""Image files to pixels and back."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from t2t import storage
from t2t.errors import BadFileError

# The largest cameras make 200 million. Pillow refuses twice its own limit.
MOST_PIXELS = 2**28
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS // 2)

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# A larger image is shrunk a strip at a time, so that there is no copy of all of it.
_PIXELS_AT_ONCE = 2**24
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TAGS = ExifTags.Base


def read_image(path: Path, shape: tuple[int, ...], fit: bool = False) -> np.ndarray:
    """uint8 of `shape`: [height, width, 1 or 3 channels]. Another size is refused, unless `fit`."""
    try:
        # Given a path, Pillow would map a TIFF file's pixels by its size after turning.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as raw,
            Image.open(raw, formats=_FORMATS) as file,
        ):
            # The header is checked first, so that an image of no use is never unpacked.
            may_fit = fit or sorted(file.size) == sorted(shape[:2])
            image = _upright(file, max(shape[:2])) if may_fit else file
            if not fit and image.size != (shape[1], shape[0]):
                raise BadFileError(
                    f"{path} is {image.width} by {image.height} pixels, and the model takes "
                    f"{shape[1]} by {shape[0]}. Resize it."
                )
            return fitted(on_ground([image])[0], shape)
    except BadFileError:
        raise
    except Image.UnidentifiedImageError:
        state = f"is not a {', '.join(_FORMATS)} file" if path.stat().st_size else "is empty"
        raise BadFileError(f"Cannot read the image {path}: it {state}.") from None
    except Image.DecompressionBombError:
        raise BadFileError(f"The image {path} has more than {MOST_PIXELS:,} pixels.") from None
    except Exception as error:  # Pillow's errors for a damaged file have no common base.
        cause = getattr(error, "strerror", None) or error
        raise BadFileError(f"Cannot read the image {path}: {cause}.") from None


def _upright(file: Image.Image, side: int) -> Image.Image:
    """RGBA. A large image is shrunk, to no less than four times `side`."""
    if file.width * file.height > _PIXELS_AT_ONCE:
        file.draft(None, (4 * side, 4 * side))
    file.load()  # This turns a TIFF file, and drops its tag.
    black, white = _range(file)
    if file.width * file.height > _PIXELS_AT_ONCE:
        factor = max(min(file.size) // (4 * side), 1)
        rows = factor * max(_PIXELS_AT_ONCE // 16 // file.width // factor, 1)
        image = Image.new("RGBA", (-(-file.width // factor), -(-file.height // factor)))
        for top in range(0, file.height, rows):
            strip = file.crop((0, top, file.width, min(top + rows, file.height)))
            image.paste(_rgba(strip, black, white).reduce(factor), (0, top // factor))
    else:
        image = _rgba(file, black, white)
    turn = _UPRIGHT.get(file.getexif().get(_TAGS.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _range(file: Image.Image) -> tuple[float, float]:
    """The values of black and of white. Pillow leaves grey of more than 8 bits as it is stored."""
    if not file.mode.startswith(("I", "F")):
        return 0, 255
    tags = getattr(file, "tag_v2", {})
    bits = tags.get(_TAGS.BitsPerSample, [32 if file.mode == "F" else 16])[0]
    is_signed, white = tags.get(_TAGS.SampleFormat, [1])[0] == 2, 2**bits - 1
    lowest, highest = file.getextrema() if file.mode in ("I", "F") else (0, 0)
    if lowest < 0 and (is_signed or file.mode == "F"):  # type: ignore[operator]
        raise ValueError("it has negative values, of no known range")
    if bits >= 32 and lowest >= 0:  # type: ignore[operator]
        # Such files mostly hold a picture of fewer bits.
        usual = [1] * (file.mode == "F") + [255, 65535] + [white >> is_signed] * (file.mode == "I")
        if not (white := next((x for x in usual if highest <= x), 0)):  # type: ignore[operator]
            raise ValueError("its values are floats, of no known range")
    return (white, 0) if tags.get(_TAGS.PhotometricInterpretation) == 0 else (0, white)


def _rgba(image: Image.Image, black: float, white: float) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGBA")
    values = np.asarray(image)
    values = values.view(np.uint32) if image.mode == "I" else values
    grey = np.round((values - np.float64(black)) * 255 / (white - black)).astype(np.uint8)
    alpha = np.where(values == image.info.get("transparency", -1), 0, 255).astype(np.uint8)
    return Image.fromarray(np.stack([grey, grey, grey, alpha], 2))


def on_ground(images: Sequence[Image.Image]) -> list[Image.Image]:
    """What is transparent becomes black, or white if more of what shows is dark than light."""
    images = [each.convert("RGBA") for each in images]
    counts = sum(np.array(x.convert("L").histogram(x.getchannel("A"))) for x in images)
    ground = "white" if np.sum(counts[:64]) > np.sum(counts[192:]) else "black"  # type: ignore[index]
    return [Image.alpha_composite(Image.new("RGBA", x.size, ground), x) for x in images]


def scaled(image: Image.Image, shape: tuple[int, ...]) -> Image.Image:
    """Scales an image until it covers `shape`, and keeps the middle."""
    size = shape[1], shape[0]
    return image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BILINEAR)


def fitted(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(scaled(image.convert("L" if shape[2] == 1 else "RGB"), shape)).reshape(shape)


def fitted_pixels(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return fitted(on_ground([_image_of(pixels)])[0], shape)


def _image_of(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def write_png(path: Path, pixels: np.ndarray) -> None:
    with storage.replacing(path) as file:
        _image_of(pixels).save(file, "PNG")
