"""Image files to pixels and back."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from t2t import storage
from t2t.errors import BadFileError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def read_image(path: Path, shape: tuple[int, ...], fit: bool = False) -> np.ndarray:
    """uint8 of `shape`: [height, width, 1 or 3 channels]. Another size is refused, unless `fit`.

    The image is turned upright, and what is transparent becomes black.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            # The header is checked first, so that an image of no use is never unpacked.
            may_fit = fit or sorted(file.size) == sorted(shape[:2])
            image = ImageOps.exif_transpose(file) if may_fit else file
            if not fit and image.size != (shape[1], shape[0]):
                raise BadFileError(
                    f"{path} is {image.width} by {image.height} pixels, and the model takes "
                    f"{shape[1]} by {shape[0]}. Resize it."
                )
            return fitted(_opaque(image), shape)
    except BadFileError:
        raise
    except Image.UnidentifiedImageError:
        state = f"is not a {', '.join(_FORMATS)} file" if path.stat().st_size else "is empty"
        raise BadFileError(f"Cannot read the image {path}: it {state}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadFileError(f"Cannot read the image {path}: {cause}.") from None


def fitted(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Scales an image until it covers `shape`, and keeps the middle."""
    image = image.convert("L" if shape[2] == 1 else "RGB")
    if image.size != (shape[1], shape[0]):
        image = ImageOps.fit(image, (shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def fitted_pixels(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return fitted(_opaque(_image_of(pixels)), shape)


def _image_of(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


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
        _image_of(pixels).save(file, "PNG")
