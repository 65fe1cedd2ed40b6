"""Recordings in every form give the same filter banks, and bad ones are named."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import tensorflow as tf

from t2t import UserError
from t2t.data_generators.audio import Waveform, filter_banks, read_audio
from t2t.errors import BadFileError
from t2t.features import FilterBank
from tests.helpers import CASES, tones

RAW = FilterBank(16000, 25, 10, "none")


def sound(rate):
    """Half a second of 300 partials below 3.5 kHz, whose loudness changes."""
    time, random = np.arange(rate // 2) / rate, np.random.default_rng(0)
    partials = np.sin(np.outer(time, random.uniform(300, 22000, 300)) + random.uniform(0, 7, 300))
    return partials.sum(1) * (1.2 + np.sin(20 * time)) / 150


def by_tensorflow(samples, bins):
    spectra = tf.signal.stft(samples - samples.mean(), 400, 160, 512)
    weights = tf.signal.linear_to_mel_weight_matrix(bins, 257, 16000, 20, 8000, tf.float64)
    energies = (tf.abs(spectra) ** 2 @ weights).numpy()
    return np.log(np.maximum(energies, energies.max() / 1e8))


def test_filter_banks_match_tensorflows():
    samples = sound(16000) + np.random.default_rng(0).normal(0.1, 0.001, 8000)
    expected = by_tensorflow(samples, 80)
    for kind, axis in ("none", ...), ("channels", 0), ("utterance", None):
        found = filter_banks(Waveform(samples, 16000), FilterBank(16000, 25, 10, kind), 80)
        wanted = expected if axis is ... else (expected - expected.mean(axis)) / expected.std(axis)
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert len(RAW.centres(len(samples))) == len(expected)


def test_the_same_on_real_speech(shared):
    waveform = read_audio(next(shared.glob("data/librispeech/**/*0000.flac")))
    expected = by_tensorflow(waveform.samples.astype(float), 80)
    np.testing.assert_allclose(filter_banks(waveform, RAW, 80), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.WAV", 16000, "PCM_U8", 1),
        ("a.wav", 44100, "PCM_24", 2),
        ("a.wav", 8000, "FLOAT", 1),
        ("a.FLAC", 22050, "PCM_16", 2),
    ],
)
def test_any_rate_depth_and_channels(tmp_path, name, rate, subtype, channels):
    samples = sound(rate)[:, None] * [[1], [0.5, 1.5]][channels - 1] / 2
    soundfile.write(tmp_path / name, samples, rate, subtype)
    (tmp_path / name).rename(tmp_path / f"{name}.mp3")
    expected = filter_banks(Waveform(sound(16000) / 2, 16000), RAW, 40)
    found = filter_banks(read_audio(tmp_path / f"{name}.mp3"), RAW, 40)
    assert np.abs(found - expected)[:, 1:26].mean() < (0.05 if "U8" in subtype else 0.002)


def test_silence_and_a_few_samples_stay_finite():
    for samples in np.zeros(1000), np.ones(3):
        found = filter_banks(Waveform(samples, 8000), FilterBank(16000, 25, 10, "channels"), 40)
        assert len(found) and np.isfinite(found).all()


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("cut.wav", lambda data: data[:5000], "cut short, at 0.2 seconds"),
        *(
            (f"cut.{x}", lambda data: data[:-700], "cut short|no samples")
            for x in ("ogg", "w64", "au", "nist", "aiff", "mp3")
        ),
        ("cut.flac", lambda data: data[:5000], ""),
        ("header.wav", lambda data: data[:20], ""),
        ("empty.wav", lambda data: b"", "it is empty"),
        ("page.wav", lambda data: b"<html>Not found</html>", "not sound"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, spoil, cause):
    path = tmp_path / name
    soundfile.write(path, sound(16000), 16000)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(BadFileError, match=f"{name}: .*({cause})"):
        read_audio(path)


def test_a_file_from_a_pipe_is_not_taken_for_cut(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", sound(16000), 16000)
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert len(read_audio(path).samples) == 8000


def test_an_mp3_with_no_length_is_not_taken_for_cut(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 5 * 44100)
    soundfile.write(
        path := tmp_path / "a.mp3", noise, 44100, bitrate_mode="CONSTANT", compression_level=0.5
    )
    path.write_bytes(path.read_bytes().replace(b"Info", bytes(4), 1))
    assert len(read_audio(path).samples) >= len(noise)


def test_limits(tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(601_000), 1000)
    with pytest.raises(BadFileError, match="limit of 600 s"):
        read_audio(tmp_path / "long.flac")
    with pytest.raises(UserError, match="some of 200 mel bins would be empty"):
        filter_banks(Waveform(sound(8000), 8000), RAW, 200)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("variable_rate_no_header.mp3", 4.1),
        ("joined.mp3", 8.1),
        ("chained.ogg", 2),
        ("title_holds_info.mp3", 1),
        ("piped.flac", 1),
    ],
)
def test_all_of_the_sound_is_read(tmp_path, name, seconds):
    samples, rate = read_audio(Path(shutil.copy(CASES / name, tmp_path / "no ending")))
    assert len(samples) / rate == pytest.approx(seconds, abs=0.1)


def test_m4a_is_read_and_a_cut_one_is_not(tmp_path):
    with av.open(str(path := tmp_path / "a.m4a"), "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(
            tones(["red"] * 5, 16000)[None].astype("f"), "flt", "mono"
        )
        frame.rate = 16000
        file.mux(stream.encode(frame) + stream.encode())
    samples, rate = read_audio(path)
    assert np.abs(np.fft.rfft(samples, rate)).argmax() == 300
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(BadFileError, match="cut short"):
        read_audio(path)


def test_opposite_channels_do_not_cancel_and_one_can_be_chosen(tmp_path):
    left = sound(16000).astype("f")
    soundfile.write(path := tmp_path / "a.wav", np.stack([left, -left], 1), 16000, "FLOAT")
    np.testing.assert_array_equal(read_audio(path).samples, left)
    np.testing.assert_array_equal(read_audio(path, channel=1).samples, -left)
    with pytest.raises(BadFileError, match="Of 2 channels"):
        read_audio(path, channel=2)
