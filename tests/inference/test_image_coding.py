import json
import math

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import t2t
from t2t import UserError
from t2t.data_generators.media_files.image_files import read_image
from tests import helpers

GREY = np.random.default_rng(0).integers(0, 256, [4, 6], np.uint8)


@pytest.fixture(scope="module")
def images(cli, tmp_path_factory):
    """The flags of a run with the example's own bottleneck, and the test images as files."""
    folder = tmp_path_factory.mktemp("images")
    pixels, _ = helpers.write_mnist(folder / "mnist")["t10k"]
    flags = [f"--output_dir={folder / 'run'}", f"--t2t_usr_dir={helpers.ROOT}/examples/my_project"]
    cli(
        "trainer",
        *(*flags, "--problem=image_mnist", f"--tmp_dir={folder}", "--generate_data"),
        *("--model=autoencoder_vq", "--hparams_set=autoencoder_vq_small", "--train_steps=60"),
        "--hparams=bottleneck_kind=sign_bits,z_size=5,batch_size=4,num_hidden_layers=1",
    )
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{index} é.PNG")
    return folder, flags, pixels


def png(path):
    return tf.io.decode_png(path.read_bytes()).numpy()[..., 0]


def test_the_decoders_codes_and_pictures_give_the_reported_metrics(cli, images, tmp_path):
    folder, flags, pixels = images
    paths = [str(folder / f"{index} é.PNG") for index in range(len(pixels))]
    lines = cli(
        "decoder",
        *(*flags, f"--picture_dir={tmp_path / 'a'}", "--decode_hparams=batch_size=4"),
        stdin="\n".join([*paths, "", ""]).encode(),
    ).lines
    codes = np.array([line.split() for line in lines[:-1]], int)
    assert codes.shape == (10, 49) and lines[-1] == ""
    drawn = np.array([png(path) for path in sorted((tmp_path / "a").iterdir())])
    shares = np.unique(codes, return_counts=True)[1] / codes.size
    reported = json.loads(cli("eval", *flags, "--eval_use_test_set").out)
    assert reported["psnr"] > 10
    assert reported["psnr"] == pytest.approx(
        np.mean(tf.image.psnr(drawn[..., None], pixels[..., None], 255)), abs=0.01
    )
    assert reported["code_use"] == len(shares) / 32
    assert reported["code_perplexity"] == pytest.approx(math.exp(-(shares * np.log(shares)).sum()))

    again = cli(
        "decoder", *flags, f"--picture_dir={tmp_path / 'b'}", stdin=f"\n{lines[3]}".encode()
    )
    assert again.lines == ["", lines[3]]
    np.testing.assert_allclose(png(tmp_path / "b/000002.png").astype(int), drawn[3], atol=1)
    assert t2t.load(folder / "run").decode(paths[:2]) == lines[:2]


def test_tensorboard_gets_originals_beside_reconstructions(images):
    [path] = (images[0] / "run/tensorboard/eval").iterdir()
    events = map(tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(path).as_numpy_iterator())
    [value] = [v for each in events for v in each.summary.value if v.tag == "reconstructions"]
    width, height, *files = value.tensor.string_val
    assert (width, height, len(files)) == (b"56", b"28", 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.png", "Line 2: Cannot read the image missing.png: No such file"),
        (__file__, "it is not a PNG, JPEG"),
        ("1 2 3", "49 codes below 32, but these are 3"),
        ("32 " * 49, "up to 32"),
    ],
    ids=["missing", "text", "few", "large"],
)
def test_bad_lines(cli, images, line, message):
    assert message in cli.fails("decoder", *images[1], stdin=f"\n{line}\n".encode())


def test_what_an_autoencoder_and_a_text_model_cannot_do(cli, images, toy, tmp_path):
    assert "no scores" in cli.fails("decoder", *images[1], "--score_file=-")
    message = cli.fails("decoder", *images[1], f"--rescore_with={images[0]}/run")
    assert "needs two text-to-text runs" in message
    model = "--model=autoencoder_vq", "--hparams_set=autoencoder_vq_small"
    assert "needs images" in cli.fails("trainer", *toy.flags[:2], *model, "--dry_run")


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "LA", "16 bits", "turned"])
def test_any_kind_of_file_gives_the_same_pixels(tmp_path, mode):
    image, exif = Image.fromarray(GREY), Image.Exif()
    if mode == "16 bits":
        image = Image.fromarray(GREY.astype(np.uint16) * 257)
    elif mode == "turned":
        image, exif[0x0112] = Image.fromarray(np.rot90(GREY)), 6
    else:
        image = image.convert(mode)
    image.save(tmp_path / "a.jpg", "PNG", exif=exif)
    for channels in 1, 3:
        found = read_image(tmp_path / "a.jpg", (4, 6, channels))
        np.testing.assert_array_equal(found, np.repeat(GREY[..., None], channels, 2))


def test_another_size_and_a_cut_file_are_refused(tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "a.png")
    with pytest.raises(UserError, match="is 6 by 4 pixels, and the model takes 4 by 6"):
        read_image(path, (6, 4, 1))
    path.write_bytes(path.read_bytes()[:55])
    with pytest.raises(UserError, match="truncated"):
        read_image(path, (4, 6, 1))
