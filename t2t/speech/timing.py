"""When each token of a transcript is spoken: by a path over the frames, or by attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2t.features import SCORED, Batch, Feature, Padded, batch_signature
from t2t.layers import topologies
from t2t.layers.module import Context, Heatmap
from t2t.models.abilities import ScoresFrames, ScoresTokens
from t2t.models.decoding import Decoding, after_prompt, batches
from t2t.models.limits import Example
from t2t.models.prediction import traced
from t2t.search.options import DecodeOptions
from t2t.speech.recordings import settings_of

_MEDIAN_WIDTH = 7
# Between a recording's quietest and loudest frame, those below this share are not speech.
_QUIET_SHARE = 0.25


class Timed(NamedTuple):
    spans: np.ndarray | None  # [tokens, 2] in seconds, or None if no path spells them.
    log_probs: list[float]  # Of the tokens and their end, where the model scores each.


def seconds_an_output(model: Any) -> float:
    settings = settings_of(model.features["inputs"])
    outputs = model.hparams.upsample_inputs if hasattr(model, "frame_scores") else 1
    frames = model.input_stride / outputs
    return float(frames * settings.hop / settings.sample_rate)


class Timer:
    """One pass of the model over each example, with its transcript given."""

    def __init__(self, decoding: Decoding, options: DecodeOptions) -> None:
        self._decoding, self._seconds = decoding, seconds_an_output(decoding.model)
        self._model: Any = decoding.model
        features = {name: self._model.features[name] for name in ("inputs", "targets")}
        signature = batch_signature(features | {SCORED: Feature(features["targets"].dims)})
        self._pass = traced(self._model, options, self._traced, [signature])[0]

    def _traced(self, batch: Batch, context: Context) -> dict[str, Any]:
        model, found = self._model, {}
        if isinstance(model, ScoresFrames):
            return {"path": model.align(batch, context)}
        maps: list[Heatmap] = []
        context.notes.heatmaps, context.notes.shows_self_attention = maps, False
        if isinstance(model, ScoresTokens):
            found["log_probs"] = model.token_scores(batch, context)
        if ctc := getattr(model, "ctc", None):
            logits, lengths = model.ctc_logits(context)
            labels = topologies.without_end(batch["targets"], ctc.end)
            return found | {"path": ctc.align(Padded(tf.nn.log_softmax(logits), lengths), labels)}
        layers = [each.values for each in maps if each.kind == "cross_attention"]
        chosen = getattr(model.vocabulary_of("targets"), "facts", {}).get("alignment_heads")
        if chosen and len(layers) > max(chosen)[0]:
            layers = [layers[layer][:, head : head + 1] for layer, head in chosen] * 2
        if layers:
            found["attention"] = tf.cast(tf.concat(layers[len(layers) // 2 :], 1), tf.float32)
        return found or {"nothing": batch["inputs"].lengths}

    def __call__(
        self, examples: Sequence[Example], ids: Sequence[Sequence[int]], batch_size: int
    ) -> list[Timed]:
        """Each one's ids have an end, which gets no span. Its own targets are a prompt."""
        whole = [after_prompt(*each) for each in zip(examples, ids, strict=True)]
        timed: dict[int, Timed] = {}
        size = 1 if self._model.frame_limit else batch_size  # It pads each to its whole window.
        for rows in batches(whole, size, self._model.input_stride):
            found = self._pass(self._decoding.batch([whole[row] for row in rows]))
            found = tf.nest.map_structure(np.asarray, found)
            for place, row in enumerate(rows):
                own = tf.nest.map_structure(lambda x, place=place: x[place], found)
                given = slice(
                    len(whole[row]["targets"]) - len(ids[row]), len(whole[row]["targets"])
                )
                log_probs = own["log_probs"][given].tolist() if "log_probs" in own else []
                spans = self._spans(own, whole[row]["inputs"], given)
                timed[row] = Timed(None if spans is None else spans * self._seconds, log_probs)
        return [timed[row] for row in range(len(whole))]

    def _spans(self, found: dict[str, Any], frames: np.ndarray, tokens: slice) -> np.ndarray | None:
        count, stride = tokens.stop - tokens.start - 1, self._model.input_stride
        if (path := found.get("path")) and path.score == -math.inf:
            return None
        if isinstance(path, topologies.Emissions):
            return path.frames[:count, None] + np.arange(2)
        if path:
            ends = np.flatnonzero(path.closes) + 1
            return np.stack([np.append(0, ends)[:-1], ends], 1)[path.labels[ends - 1] != 0]
        positions = -(-len(frames) // stride)
        starts = np.linspace(0, positions, count + 1)  # A model with no attention shows no more.
        if "attention" in found:
            starts = warped(_sharpened(found["attention"][:, tokens, :positions]))
        return _within_sound(np.stack([starts[:-1], starts[1:]], 1), frames[::stride].mean(1))


def _sharpened(weights: np.ndarray) -> np.ndarray:
    """From [heads, tokens, positions]: standardised over tokens, smoothed in time, and averaged."""
    weights = (weights - weights.mean(1, keepdims=True)) / (weights.std(1, keepdims=True) + 1e-9)
    padded = np.pad(weights, [(0, 0), (0, 0), (_MEDIAN_WIDTH // 2,) * 2], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _MEDIAN_WIDTH, 2)
    return np.mean([np.median(head, 2) for head in windows], 0)


def warped(gains: np.ndarray) -> np.ndarray:
    """The column at which the best path enters each row. It steps right, down, or both."""
    totals, entries = [np.where(np.arange(gains.shape[1]), -math.inf, 0)], list[np.ndarray]()
    for row in gains.astype(np.float64):
        above = totals[-1]
        sums = np.cumsum(row)
        diagonal = np.append(-math.inf, above[:-1]) if entries else above
        entries.append(np.maximum(above, diagonal) - sums + row)
        totals.append(sums + np.maximum.accumulate(entries[-1]))
    starts, column = [], gains.shape[1] - 1
    for above, entry in zip(totals[-2::-1], entries[::-1], strict=True):
        starts.append(column := int(np.argmax(entry[: column + 1])))
        column -= bool(column and above[column - 1] >= above[column])
    return np.array(starts[::-1])


def _within_sound(spans: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Attention gives each pause to a token. This takes it away again."""
    loud = np.flatnonzero(levels >= levels.min() + _QUIET_SHARE * np.ptp(levels))
    first, end = (np.searchsorted(loud, spans[:, side]) for side in (0, 1))
    trimmed = np.stack([loud[np.minimum(first, len(loud) - 1)], loud[end - 1] + 1], 1)
    return np.where((first < end)[:, None], trimmed, spans)
