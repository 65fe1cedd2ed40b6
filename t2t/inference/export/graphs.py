"""The functions that an export holds. They do in the graph what `Decoding` does around it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from t2t.data_generators.reading.batching import cut_pairs, input_cut
from t2t.data_generators.vocabularies import graph_tokenizers
from t2t.errors import UserError, import_extra
from t2t.features import Feature, Padded
from t2t.inference.export import front_ends
from t2t.models.abilities import Codes, class_log_probs
from t2t.models.limits import fitted, transcribes
from t2t.models.model import Model, estimates, is_headless, is_tagger, one_pass_of
from t2t.models.prediction import predict
from t2t.search.base import KEYS_A_SEED, SearchRequest
from t2t.search.options import DecodeOptions
from t2t.search.rules import is_among

Tensors = dict[str, tf.Tensor]
# A function of named tensors, with their specs.
Signature = tuple[Callable[..., Tensors], list[tf.TensorSpec]]


def specs_of(name: str, feature: Feature) -> list[tf.TensorSpec]:
    """Only a sequence needs lengths."""
    values, lengths = feature.batch_spec()
    named = [
        tf.TensorSpec.from_spec(values, name),
        tf.TensorSpec.from_spec(lengths, f"{name}_lengths"),
    ]
    return named[: 1 + feature.is_sequence]


def padded(feature: Feature, values: tf.Tensor, lengths: tf.Tensor | None = None) -> Padded:
    if lengths is None:
        lengths = tf.fill(tf.shape(values)[:1], feature.dims[0].size if feature.dims else 1)
    return Padded(values, lengths)


def as_trained(model: Model, inputs: Padded) -> Padded:
    limit = input_cut(model.hparams, model.features)
    if limit and model.features["inputs"].is_pair:
        return cut_pairs(inputs, limit, model.features["inputs"])
    if limit and getattr(vocabulary := model.features["inputs"].vocabulary, "keeps_end", False):
        is_end = (inputs.lengths > limit)[:, None] & (
            tf.range(tf.shape(inputs.values)[1]) == limit - 1
        )
        end = tf.constant(vocabulary and vocabulary.eos_id, tf.int64)
        inputs = inputs._replace(values=tf.where(is_end, end, inputs.values))
    return _start_of(inputs, limit) if limit else inputs


def _start_of(x: Padded, limit: int) -> Padded:
    return Padded(x.values[:, :limit], tf.minimum(x.lengths, limit))


class Graphs(tf.Module):
    """Holds all that the signatures read, so that saving this saves them whole."""

    def __init__(self, model: Model, options: DecodeOptions) -> None:
        super().__init__()
        self.weights = [parameter.variable for parameter in model.parameters.values()]
        # Neither the model nor its hparams are to be walked through by saving.
        self._model, self._options = lambda: model, lambda: options
        given = {name: each for name, each in model.features.items() if each.role == "input"}
        if given.keys() - {"inputs"}:
            raise UserError(f"An export takes one input, `inputs`, and not {', '.join(given)}.")
        source, target = given.get("inputs"), model.features.get("targets")
        written, read = (x and x.vocabulary for x in (target, source or target))
        self.writer = written and written.graph_tokenizer()
        self.reader = self.writer if read is written else read and read.graph_tokenizer()
        self.reader = None if source and source.is_pair else self.reader  # A pair comes as ids.

    def signatures(self) -> dict[str, Signature]:
        model, options = self._model(), self._options()
        feature = model.features.get("inputs") or model.features["targets"]
        specs = specs_of("inputs", feature)
        if isinstance(model, Codes):
            codes = tf.TensorSpec([None, math.prod(model.grid)], tf.int32, "codes")
            return {
                "serving_default": (self._running("codes", model.codes, feature), specs),
                "images": (self._running("images", model.images, None), [codes]),
            }
        if one_pass_of(model):

            def encoded(*tensors: tf.Tensor) -> Tensors:
                return one_pass(
                    model, options, *self._bounded(_checked(feature, *tensors), options)
                )

            return {"serving_default": (encoded, specs)}
        if options.stop or options.split_sentences:
            raise UserError(
                "An export cannot look for stop strings, or split sentences. Leave out that decode "
                "hparam."
            )
        if (
            options.lexicon
            or options.hotwords
            or options.ctc_weight
            or options.lm not in ("", "none")
        ):
            raise UserError("An export holds none of lexicon, lm, hotwords and ctc_weight.")
        if getattr(model.features.get("targets"), "arpa", "") and not options.lm:
            raise UserError(
                "This run decodes with a language model, which an export cannot hold. To go "
                "without it, pass --decode_hparams=lm=none."
            )
        if not model.has_text_outputs:
            return {"serving_default": (lambda *x: frame_scores(model, options, *x), specs)}

        def signature(search: Callable[..., Tensors], given: Any, is_n_best: bool) -> Signature:
            def run(*tensors: tf.Tensor) -> Tensors:
                own = fitted(model, dataclasses.replace(options, return_beams=is_n_best))
                found = search(own, *tensors)
                if is_n_best:
                    return found if own.temperature else _distinct(found)
                return {name: x[:, 0] for name, x in found.items() if name != "scores"}

            return run, given

        main: Signature = self._ids, specs
        if self.writer and self.reader:
            main = self._texts, [tf.TensorSpec([None], tf.string, "inputs")]
        elif self.writer and not feature.vocabulary:
            main = self._media, specs
        n_best, lists = signature(*main, True), options.return_beams or options.write_beam_scores
        found = {"serving_default": n_best if lists else signature(*main, False), "n_best": n_best}
        if feature.audio:
            sound = [tf.TensorSpec([None, None], tf.float32, "inputs"), specs[1]]
            found["waveform"] = signature(functools.partial(self._heard, main[0]), sound, False)
        return found

    def _heard(self, search: Callable, options: DecodeOptions, *tensors: tf.Tensor) -> Tensors:
        model = self._model()
        samples = _checked(feature := model.features["inputs"], *tensors)
        found = search(options, *front_ends.frames_of(samples, feature))
        if not (transcribes(model) and self.writer):
            return found
        is_whisper = model.vocabulary_of("targets").kind == "whisper"
        is_silent = front_ends.are_silent(samples, feature, is_whisper)[:, None]
        return found | {"outputs": tf.where(is_silent, "", found["outputs"])}

    def _running(self, name: str, method: Callable, feature: Feature | None) -> Callable:
        def run(x: tf.Tensor) -> Tensors:
            given = padded(feature, x) if feature else x
            return {name: predict(self._model(), self._options(), method, given)}

        return run

    def _texts(self, options: DecodeOptions, texts: tf.Tensor) -> Tensors:
        assert self.reader and self.writer
        texts, feature = graph_tokenizers.repaired(texts), self._model().features.get("inputs")
        if form := (feature or self._model().features["targets"]).normal_form:
            texts = import_extra("tensorflow_text", "serve").normalize_utf8(texts, form)
        if feature is None:
            return self._continued(options, self.reader.encode(texts))
        is_blank = (stripped := graph_tokenizers.stripped(texts)) == ""
        texts = texts if "margins" in feature.whitespace else stripped
        if prefix := feature.prefix_of(options.part):
            texts = tf.strings.join([prefix, texts])
        end = self._model().vocabulary_of("inputs").end_ids[0]
        if feature.has_sentences:
            # A blank input has no sentence, and what is said for it is dropped below.
            filled = tf.where(is_blank, ".", texts)
            rows = graph_tokenizers.sentence_rows(filled, self.reader, feature.frame_shape[0], end)
        else:
            rows = graph_tokenizers.with_end(self.reader.encode(texts), end)
        found = self._media(options, rows.to_tensor(), tf.cast(rows.row_lengths(), tf.int32))
        is_blank = is_blank[:, None]
        return {
            "outputs": tf.where(is_blank, "", found["outputs"]),
            "scores": tf.where(is_blank, -math.inf, found["scores"]),
        }

    def _continued(self, options: DecodeOptions, prompts: tf.RaggedTensor) -> Tensors:
        """Decoded with its prompt, a continuation keeps the space that it starts with."""
        assert self.writer
        found = self._ids(options, prompts.to_tensor(), tf.cast(prompts.row_lengths(), tf.int32))
        owners = tf.repeat(tf.range(prompts.nrows()), options.beam_size)
        whole = tf.concat([tf.gather(prompts, owners), _ragged(found)], 1)
        characters = tf.strings.unicode_split(self.writer.decode(whole), "UTF-8")
        start = tf.gather(tf.strings.length(self.writer.decode(prompts), "UTF8_CHAR"), owners)
        is_new = tf.ragged.range(characters.row_lengths()) >= tf.cast(start, tf.int64)[:, None]
        return _as_text(
            found, tf.strings.reduce_join(tf.ragged.boolean_mask(characters, is_new), 1)
        )

    def _media(self, options: DecodeOptions, *tensors: tf.Tensor) -> Tensors:
        assert self.writer
        found = self._ids(options, *tensors)
        return _as_text(found, self.writer.decode(_ragged(found)))

    def _ids(self, options: DecodeOptions, *tensors: tf.Tensor) -> Tensors:
        """The outputs are [batch, beam, time], with no prompt and no end of sentence."""
        model, targets = self._model(), self._model().features["targets"]
        source = model.features.get("inputs")
        given = self._bounded(_checked(source or targets, *tensors), options)
        rows = tf.shape(given.lengths)[0]
        none = tf.zeros([rows], tf.int32)
        prompts = Padded(tf.zeros([rows, 0], tf.int64), none) if source else given
        positions = -(-given.lengths // model.input_stride) if source else none
        limits = none + (targets.dims[0].size or options.output_limit(2**30))
        if targets.is_sequence and options.extra_length is not None:
            wanted = tf.maximum(positions + options.extra_length, options.min_length + 1)
            limits = tf.minimum(limits, wanted)
        if options.max_total_length and not source:
            limits = tf.minimum(limits, tf.maximum(options.max_total_length - given.lengths, 1))
        keys = tf.range(tf.cast(rows, tf.int64))
        if options.temperature and "seed" in options.unset:
            keys += KEYS_A_SEED * tf.random.uniform([], 0, 2**31, tf.int64)
        batch, request = {"inputs": given} if source else {}, SearchRequest(prompts, limits, keys)
        ids, lengths, scores = predict(model, options, model.decode, batch, request, options)

        start = prompts.lengths[:, None]
        lengths = tf.where(scores > -math.inf, tf.maximum(lengths - start, 0), 0)
        ids = tf.pad(tf.cast(ids, tf.int64), [[0, 0], [0, 0], [0, 1]])
        places = (start + 0 * lengths)[..., None] + tf.range(
            tf.reduce_max(tf.pad(lengths, [[0, 1], [0, 0]]))
        )
        ids = tf.gather(ids, tf.minimum(places, tf.shape(ids)[2] - 1), batch_dims=2)
        kept = tf.sequence_mask(lengths, tf.shape(ids)[2])
        kept &= ~is_among(ids, targets.vocabulary.end_ids if targets.vocabulary else ())
        return {
            "outputs": tf.where(kept, ids, tf.zeros_like(ids)),
            "outputs_lengths": tf.reduce_sum(tf.cast(kept, tf.int32), 2),
            "scores": scores,
        }

    def _bounded(self, x: Padded, options: DecodeOptions) -> Padded:
        """As `Decoding.bounded`: an input keeps its start and its last, and a prompt its end."""
        model, limit = self._model(), options.max_input_size
        feature = model.features.get("inputs")
        x = as_trained(model, x) if feature else x
        if feature and not feature.is_sequence:
            return x
        if not options.truncate:
            long = tf.where(x.lengths > limit * model.input_stride)[:, 0]
            message = f"These inputs exceed max_input_size, {limit}. Export with more, or truncate:"
            with tf.control_dependencies([tf.Assert(tf.size(long) == 0, [message, long], 20)]):
                return Padded(*map(tf.identity, x))
        if feature and feature.is_frames:
            return _start_of(x, limit * model.input_stride)
        width = tf.shape(x.values)[1]
        places, excess = tf.range(tf.minimum(width, limit)), tf.maximum(x.lengths - limit, 0)
        places += excess[:, None] * (tf.cast(places == limit - 1, tf.int32) if feature else 1)
        return Padded(tf.gather(x.values, places, batch_dims=1), x.lengths - excess)


def _checked(feature: Feature, values: tf.Tensor, lengths: tf.Tensor | None = None) -> Padded:
    if lengths is not None:
        message = "inputs_lengths must have one entry for each row, up to the padded length."
        tf.debugging.assert_equal(tf.shape(lengths), tf.shape(values)[:1], message)
        is_prompt = feature.role == "target" and feature.vocabulary
        least = int(feature.vocabulary.first_is_given) if feature.vocabulary and is_prompt else 1
        tf.debugging.assert_equal(
            (lengths >= least) & (lengths <= tf.shape(values)[1]), True, message
        )
    return padded(feature, values, lengths)


def _distinct(found: Tensors) -> Tensors:
    """A text that other ids have spelled already goes to the end, as a place with no hypothesis."""
    texts, scores = found["outputs"], found["scores"]
    if texts.dtype != tf.string:
        return found
    places = tf.range(tf.shape(texts)[1])
    repeats = (texts[:, :, None] == texts[:, None, :]) & (places < places[:, None])
    is_spare = tf.reduce_any(repeats, 2) | (scores == -math.inf)
    order = tf.argsort(places + tf.size(places) * tf.cast(is_spare, tf.int32))
    texts, scores = tf.where(is_spare, "", texts), tf.where(is_spare, -math.inf, scores)
    return {
        k: tf.gather(x, order, batch_dims=1) for k, x in (("outputs", texts), ("scores", scores))
    }


def _ragged(found: Tensors) -> tf.RaggedTensor:
    """[batch * beam, ids]"""
    ids, lengths = found["outputs"], tf.reshape(found["outputs_lengths"], [-1])
    flat = tf.reshape(ids, [tf.size(lengths), tf.shape(ids)[2]])
    return tf.RaggedTensor.from_tensor(flat, lengths=tf.cast(lengths, tf.int64))


def _as_text(found: Tensors, texts: tf.Tensor) -> Tensors:
    return {"outputs": tf.reshape(texts, tf.shape(found["scores"])), "scores": found["scores"]}


def frame_scores(model: Any, options: DecodeOptions, *tensors: tf.Tensor) -> Tensors:
    """Of a CTC encoder: [batch, frames, classes], and how many frames each row has."""
    batch = {"inputs": as_trained(model, padded(model.features["inputs"], *tensors))}
    found = predict(model, options, model.frame_scores, batch)
    return {"log_probs": found.values, "log_probs_lengths": found.lengths}


def one_pass(model: Any, options: DecodeOptions, *tensors: tf.Tensor) -> Tensors:
    """An input's vector, its number, or the scores of its classes, or of its tokens' tags."""
    batch = {"inputs": as_trained(model, padded(model.features["inputs"], *tensors))}
    if is_headless(model):
        return {"vectors": predict(model, options, model.embed, batch)}
    if estimates(model):
        found, labels = (
            predict(model, options, model.estimate, batch),
            model.vocabulary_of("targets"),
        )
        if labels.task == "multi":
            return {"probabilities": found}
        return {"values": labels.mean + labels.deviation * found[:, 0]}
    scores = model.tag if is_tagger(model) else functools.partial(class_log_probs, model)
    return {"log_probs": predict(model, options, scores, batch)}
