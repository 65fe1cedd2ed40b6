"""The frames of `audio.filter_banks` in TensorFlow's ops, so that an export takes samples."""

import numpy as np
import tensorflow as tf

from t2t.data_generators import audio
from t2t.features import Feature, FilterBank, Padded
from t2t.speech import levels
from t2t.speech.recordings import settings_of


def frames_of(samples: Padded, feature: Feature) -> Padded:
    """From [batch, time] at the model's own rate."""
    settings, [bins] = settings_of(feature), feature.frame_shape

    def of_row(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        x = _of_one(tf.cast(row[0][: row[1]], tf.float64), settings, bins)
        return tf.ensure_shape(tf.cast(x, tf.float32), [None, bins])

    spec = tf.RaggedTensorSpec([None, bins], tf.float32, ragged_rank=0)
    rows = tf.map_fn(of_row, tuple(samples), fn_output_signature=spec)
    return Padded(rows.to_tensor(), tf.cast(rows.row_lengths(), tf.int32))


def are_silent(samples: Padded, feature: Feature, at_any_level: bool) -> tf.Tensor:
    """[batch], by the rule of `levels`."""
    step = round(levels.STEP_SECONDS * settings_of(feature).sample_rate)

    def of_row(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        size = tf.minimum(step, row[1])
        steps = tf.reshape(tf.cast(row[0][: row[1] // size * size], tf.float64), [-1, size])
        powers = tf.math.reduce_variance(steps, 1)
        heard = tf.sort(tf.boolean_mask(powers, powers > levels.NOTHING))
        third, loudest = tf.pad(heard, [[0, 3]])[2], tf.reduce_max(powers)
        is_steady = (tf.size(heard) >= levels.LEAST_STEPS) & (loudest < levels.STEADY_RATIO * third)
        return (tf.size(heard) == 0) | (is_steady & ((loudest < levels.FAINT) | at_any_level))

    return tf.map_fn(of_row, tuple(samples), fn_output_signature=tf.bool)


def _at_least(x: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.pad(x, [[0, tf.maximum(size - tf.size(x), 0)]])


def _of_one(x: tf.Tensor, settings: FilterBank, bins: int) -> tf.Tensor:
    kind, hop = settings.normalization, settings.hop
    if kind == "waveform":
        x = _at_least(x, settings.window)
        x = (x - tf.reduce_mean(x)) / tf.sqrt(tf.math.reduce_variance(x) + 1e-7)
        rows, real = (tf.signal.frame(y, hop, hop, pad_end=True) for y in (x, tf.ones_like(x)))
        return tf.concat([rows, tf.reduce_sum(real, 1, keepdims=True)], 1)
    if kind == "whisper":
        count, whole = -(-tf.size(x) // hop) + audio.WHISPER_TAIL, audio.WHISPER_SECONDS * 16000
        count = tf.where(tf.size(x) <= whole, tf.minimum(count, whole // hop), count)
        x = tf.pad(_at_least(x, count * hop), [[settings.window // 2] * 2], "reflect")
        logs = tf.math.log(tf.maximum(_energies(x, settings, bins)[:count], 1e-10)) / np.log(10)
        return (tf.maximum(logs, tf.reduce_max(logs) - 8) + 4) / 4
    if kind == "fixed":
        logs = tf.math.log(_energies(x, settings, bins) + audio.FLOOR)
        return (logs - audio.FIXED_MEAN) / audio.FIXED_DEVIATION
    energies = _energies(x - tf.reduce_mean(x), settings, bins)
    floor = tf.maximum(tf.reduce_max(energies) * audio.FLOOR, 1e-30)
    logs, axis = tf.math.log(tf.maximum(energies, floor)), 0 if kind == "channels" else None
    deviation = tf.maximum(tf.math.reduce_std(logs, axis), audio.LEAST_DEVIATION)
    return logs if kind == "none" else (logs - tf.reduce_mean(logs, axis)) / deviation


def _energies(x: tf.Tensor, settings: FilterBank, bins: int) -> tf.Tensor:
    filters, hann = audio.mel_filters(settings, bins), np.hanning(settings.window + 1)[:-1]
    frames = tf.signal.frame(_at_least(x, settings.window), settings.window, settings.hop)
    if settings.normalization == "fixed":
        frames -= tf.reduce_mean(frames, 1, keepdims=True)
    return tf.abs(tf.signal.rfft(frames * hann, [2 * (len(filters) - 1)])) ** 2 @ filters
