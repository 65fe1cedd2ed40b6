"""Image files to pixels and back."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from t2t import storage
from t2t.errors import UserError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def read_image(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 of `shape`: [height, width, 1 or 3 channels]. Another size is refused.

    The image is turned upright, and what is transparent becomes black.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            # The header is checked first, so that a huge image is never unpacked.
            image = (
                ImageOps.exif_transpose(file) if sorted(file.size) == sorted(shape[:2]) else file
            )
            if image.size != (shape[1], shape[0]):
                raise UserError(
                    f"{path} is {image.width} by {image.height} pixels, and the model takes "
                    f"{shape[1]} by {shape[0]}. Resize it."
                )
            return np.asarray(_opaque(image).convert("L" if shape[2] == 1 else "RGB")).reshape(
                shape
            )
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {cause}.") from None


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its values are floats, of no known range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values, and not scale them.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its values have more than 16 bits")
        image = Image.fromarray(np.round(values / 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))


def write_png(path: Path, pixels: np.ndarray) -> None:
    with storage.replacing(path) as file:
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
