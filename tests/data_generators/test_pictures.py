"""Image and video files give the picture that a viewer shows."""

import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image

from t2t.data_generators.media_files import image_files
from t2t.data_generators.media_files.image_files import read_image
from t2t.data_generators.media_files.video import read_video
from t2t.errors import BadFileError
from t2t.experiment.configuration import Configuration
from tests.helpers import CASES

RAMP = np.arange(0, 256, 4).reshape(8, 8, 1)


@pytest.mark.parametrize("name", ["int32", "twelve_bit", "white_is_zero_16"])
def test_a_deep_tiff_gives_its_twin_of_8_bits(name):
    np.testing.assert_allclose(read_image(CASES / f"{name}.tif", (8, 8, 1)), RAMP, atol=1)


@pytest.mark.parametrize("values", [RAMP * 2**23 / 0.996, RAMP * 257, RAMP / np.float32(255)])
def test_32_bits_at_any_usual_scale(tmp_path, values):
    kind = "f" if values.max() <= 1 else "i"
    Image.fromarray(values[..., 0].astype(kind)).save(tmp_path / "a.tif")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif", (8, 8, 1)), RAMP, atol=1)


@pytest.mark.parametrize(
    "name", ["grey_turned.tif", "exif_unit_as_text.jpg", "exif_resolution_as_text.jpg"]
)
def test_a_turned_picture_is_upright(name):
    stored = np.arange(0, 128, 4).reshape(4, 8, 1)
    np.testing.assert_allclose(read_image(CASES / name, (8, 4, 1)), np.rot90(stored, -1), atol=6)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_nothing_stays_visible(tmp_path, ink, ground):
    drawn = np.eye(8, dtype=bool)[..., None]
    image = Image.fromarray(np.where(drawn, [ink] * 3 + [255], [ink] * 3 + [0]).astype("B"))
    for name in "a.png", "a.gif":
        image.save(tmp_path / name)
        assert (read_image(tmp_path / name, (8, 8, 1)) == np.where(drawn, ink, ground)).all()
    assert (read_video(tmp_path / "a.gif", (2, 8, 8, 1)) == np.where(drawn, ink, ground)).all()


def test_a_large_image_is_shrunk_in_strips(tmp_path, monkeypatch):
    pixels = np.add.outer(np.arange(200), np.arange(300) // 6).astype("B")
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    whole = read_image(path, (6, 6, 3), fit=True)
    monkeypatch.setattr(image_files, "_PIXELS_AT_ONCE", 1000)
    np.testing.assert_allclose(read_image(path, (6, 6, 3), fit=True), whole.astype(int), atol=2)
    header = b"IHDR" + struct.pack(">II", 17_000, 17_000) + path.read_bytes()[24:29]
    checked = header + struct.pack(">I", zlib.crc32(header))
    path.write_bytes(path.read_bytes()[:12] + checked + path.read_bytes()[33:])
    with pytest.raises(BadFileError, match="more than 268,435,456 pixels"):
        read_image(path, (6, 6, 3), fit=True)


def stored_frame(name):
    with av.open(str(CASES / name)) as container:
        return np.asarray(next(container.decode(video=0)).to_image().convert("L"), int)


def test_mirrored_video_is_not_upside_down():
    found = read_video(CASES / "mirrored.mp4", (1, 32, 32, 1))[0, ..., 0]
    np.testing.assert_allclose(found, stored_frame("mirrored.mp4")[:, ::-1], atol=12)


def test_wide_pixels_are_wide():
    found = read_video(CASES / "wide_pixels.mp4", (1, 32, 64, 1))[0, ..., 0]
    assert np.abs(found - stored_frame("wide_pixels.mp4").repeat(2, 1)).mean() < 4


@pytest.mark.parametrize(
    ("problem", "overrides", "mirrors"),
    [("image_cifar10", "", True), ("image_mnist", "", False), ("image_files", "mirror=true", True)],
)
def test_only_what_is_known_to_allow_it_is_mirrored(problem, overrides, mirrors):
    config = Configuration([], [], {"problem": problem, "hparams_set": "resnet_tiny"})
    assert config.hparams([overrides]).mirror is mirrors
