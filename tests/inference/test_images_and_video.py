"""Users' own images and videos, from folders to labels."""

import json
import re

import av
import numpy as np
import pytest
from PIL import Image

from t2t.data_generators.media_files.video import read_video
from t2t.errors import BadFileError
from tests.helpers import read_records

TINY = "--hparams=layer_sizes=[1],filter_sizes=[4,8],batch_size=8,learning_rate_warmup_steps=5"
FORMS = [("RGB", "jpg"), ("L", "JPEG"), ("P", "PNG"), ("RGBA", "png"), ("RGB", "webp")]


def write_video(path, levels, codec="mpeg4"):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).integers(-5, 6, [len(levels), 32, 48, 1])
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, width=48, height=32, bit_rate=10**6)
        for level, grain in zip(levels, noise, strict=True):
            pixels = np.repeat(level + grain, 3, 2).astype("B")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def bindings(name, **values):
    return [f"--gin_param={name}.{key} = {value!r}" for key, value in values.items()]


def test_images_in_any_form_are_learned_and_labelled(cli, tmp_path):
    for label, level in ("dark", 30), ("très clair", 220):
        (tmp_path / "photos" / label / "more").mkdir(parents=True)
        for index in range(15):
            mode, ending = FORMS[index % 5]
            image = Image.new("RGB", (9 + index, 30 - index), (level + index,) * 3).convert(mode)
            image.save(tmp_path / "photos" / label / ("more" * (index > 9)) / f"{index}.{ending}")
    for name in "dark/.DS_Store", "dark/Thumbs.db", "dark/notes.txt", "dark/empty.png":
        (tmp_path / "photos" / name).touch()
    whole = (tmp_path / "photos/dark/0.jpg").read_bytes()
    (tmp_path / "photos/dark/cut.jpg").write_bytes(whole[:-20])
    run = f"--output_dir={tmp_path / 'run'}"
    flags = "--problem=image_files", "--model=resnet", "--hparams_set=resnet_tiny", TINY, run
    flags += (
        "--generate_data",
        *bindings("ImageFiles", train=f"{tmp_path}/photos", height=8, width=10),
    )
    (tmp_path / "photos/dark/phone.HEIC").touch()
    assert "phone.HEIC. Convert them" in cli.fails("trainer", *flags)
    (tmp_path / "photos/dark/phone.HEIC").unlink()
    assert re.search(r"(cut.jpg|empty.png): .*skip_bad_files", cli.fails("trainer", *flags))
    err = cli(
        "trainer", *flags, *bindings("ImageFiles", skip_bad_files=True), "--train_steps=60"
    ).err
    assert "hparams.mirror = False" in (tmp_path / "run/config.gin").read_text()
    assert "empty.png: it is empty" in err and "ignoring 1 file(s)" in err
    splits = json.loads((tmp_path / "run/data/image_files.manifest.json").read_text())["splits"]
    assert sum(x["examples"] for x in splits.values()) == 30
    assert sum(x["skipped"].get("unreadable", 0) for x in splits.values()) == 2
    lines = f"{tmp_path}/photos/très clair/2.PNG\n{tmp_path}/photos/dark/1.JPEG\n".encode()
    assert cli("decoder", run, stdin=lines).lines == ["très clair", "dark"]
    ranked = cli("decoder", run, "--decode_hparams=crops=14,return_beams=true", stdin=lines)
    assert ranked.lines == ["très clair\tdark", "dark\ttrès clair"]


def test_only_a_resnet_takes_crops(cli, trained):
    flags = f"--output_dir={trained}", "--decode_hparams=crops=14"
    assert "crops, as resnet does" in cli.fails("decoder", *flags, stdin=b"red")


@pytest.mark.parametrize("name", ["a.AVI", "a.mp4", "a.mkv"])
def test_frames_are_spread_over_a_video_and_a_cut_one_is_named(tmp_path, name):
    path = write_video(tmp_path / name, range(20, 220, 5))
    clip = read_video(path, (4, 8, 8, 3))
    np.testing.assert_allclose(clip.mean((1, 2, 3)), [45, 95, 145, 195], atol=2.4)
    assert read_video(path, (50, 4, 6, 1)).shape == (50, 4, 6, 1)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(BadFileError, match=f"{name}: it is (cut short|damaged)"):
        read_video(path, (4, 8, 8, 3))


def test_a_video_that_was_trimmed_without_coding_it_again(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", range(20, 220, 5))
    with av.open(str(whole)) as source, av.open(str(tmp_path / "end.mp4"), "w") as trimmed:
        stream = trimmed.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.pts = packet.dts = packet.pts - 24 * packet.duration
            packet.stream = stream
            trimmed.mux(packet)
    clip = read_video(tmp_path / "end.mp4", (2, 8, 8, 3))
    np.testing.assert_allclose(clip.mean((1, 2, 3)), [160, 200], atol=2.4)


def test_what_is_not_a_video_is_named(tmp_path):
    write_video(tmp_path / "other.avi", [50] * 5)
    Image.new("RGB", (8, 8)).save(tmp_path / "still.png")
    playlist = b"ffconcat version 1.0\nfile other.avi\n"
    for data in b"", b"text", playlist, (tmp_path / "still.png").read_bytes():
        (tmp_path / "a.avi").write_bytes(data)
        with pytest.raises(BadFileError, match=r"a.avi: it is (empty|damaged, or is not a video)"):
            read_video(tmp_path / "a.avi", (4, 8, 8, 3))


def test_ucf_lists_groups_and_clips_of_two_channels(cli, tmp_path):
    names = [
        f"{x}/v_{x}_g{group:02}_c{clip:02}.npy"
        for x in "AB"
        for group in range(5)
        for clip in (1, 2)
    ]
    for index, name in enumerate(names):
        (tmp_path / "clips" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "clips" / name, np.full([2, 3, 4, 2], index, "B"))
    (tmp_path / "trainlist01.txt").write_text("".join(f"{name} 1\r\n" for name in names))
    sizes = {"frames": 2, "height": 3, "width": 4, "channels": 2, "root": f"{tmp_path}/clips"}
    flags = "--problem=video_files", f"--data_dir={tmp_path / 'data'}"
    flags += tuple(bindings("VideoFiles", train=f"{tmp_path}/trainlist01.txt", **sizes))
    cli("datagen", *flags)
    dev = {(x["inputs"][0], *x["targets_text"]) for x in read_records(tmp_path / "data", "dev")}
    assert dev and dev == {(bytes([x[0] ^ 1]) * 48, label) for x, label in dev}  # Both of a group.
    np.save(tmp_path / "clips" / names[0], np.array([{}]), allow_pickle=True)
    assert f"{names[0]} as a .npy array" in cli.fails("datagen", *flags)
    (tmp_path / "test.txt").write_text("C/a.npy")
    assert "Unknown class" in cli.fails(
        "datagen", *flags, *bindings("VideoFiles", test=f"{tmp_path}/test.txt")
    )


def test_real_clips_go_all_the_way(cli, shared, tmp_path):
    root, run = shared / "data/ucf101/UCF-101", f"--output_dir={tmp_path}"
    flags = "--problem=video_files", "--model=resnet", "--hparams_set=resnet_3d_tiny", TINY, run
    crops = "--hparams=crop_frames=8,crop_height=112,crop_width=144"
    cli(
        "trainer",
        *flags,
        crops,
        *bindings("VideoFiles", train=str(root)),
        "--generate_data",
        "--train_steps=1",
    )
    paths = "\n".join(map(str, root.glob("*/*.avi"))).encode()
    labels = cli("decoder", run, "--decode_hparams=crops=14", stdin=paths).lines
    assert len(labels) == 2 and set(labels) <= {"ApplyEyeMakeup", "BaseballPitch"}
