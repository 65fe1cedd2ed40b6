"""The Latent Transformer (Kaiser et al., 2018; Roy et al., 2018) and its hparam sets."""

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow as tf

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError
from t2t.features import Batch, Features, Padded
from t2t.hparams import Group, HParam, HParams
from t2t.layers import stacks
from t2t.layers.bottlenecks import Quantized
from t2t.layers.dense import Dense
from t2t.layers.embedding import Embedding
from t2t.layers.losses import Sum, cross_entropy
from t2t.layers.module import Context, Module
from t2t.layers.tokens import Tokens
from t2t.models import encoding, transformer
from t2t.models.bottleneck_hparams import BottleneckHParams, make_bottleneck
from t2t.models.model import Model, Outputs
from t2t.search import loop
from t2t.search.base import Hypotheses, SearchRequest, Stepper
from t2t.search.beam import length_penalty
from t2t.search.options import DecodeOptions
from t2t.search.rules import rules_for
from t2t.search.strategy import kind_of_search
from t2t.state import State, StateLayout

__all__ = ["transformer_ae_small", "transformer_ae_tiny"]

_NO_PENALTY: dict[str, Any] = {"alpha": 0.0, "length_penalty": None, "early_stopping": "false"}
_PADDING, _END, _FIRST_CODE = range(3)  # The prior's own ids.


class LatentHParams(Group, effect="training"):
    """The Latent Transformer.

    The hparams of the Transformer and of bottlenecks apply too.
    """

    models = "transformer_ae"

    num_prior_layers = HParam(2, minimum=1, effect="weights")
    """The blocks in the prior."""
    num_compress_layers = HParam(1, minimum=0, effect="weights")
    """The blocks before the bottleneck."""
    prior_scale = HParam(1.0, minimum=0, effect="loss")
    """Scales the prior's loss."""
    z_dropout = HParam(0.1, minimum=0, below=1)
    """The share of codes hidden from the decoder in training, so that it survives a wrong one."""
    unmasked_percentage = HParam(0.1, minimum=0, below=1)
    """The share of true tokens shown to the decoder in training. They are not predicted."""


class _Fit(NamedTuple):
    """Each is [batch, time], with zeros where nothing is predicted."""

    exact: tf.Tensor
    smoothed: tf.Tensor
    right: tf.Tensor


def _fit(
    x: tf.Tensor,
    head: Embedding,
    labels: tf.Tensor,
    mask: tf.Tensor,
    context: Context,
    smoothing: float = 0.0,
) -> _Fit:
    rows = Tokens(x, mask, context.static_shapes)
    labels = rows.select(labels)
    right = tf.argmax(head.logits(rows.tensor), 1, labels.dtype) == labels
    losses = cross_entropy(rows.tensor, head, labels, smoothing)
    return _Fit(*map(rows.restore, (*losses, tf.cast(right, tf.float32))))


class _Prior(Module):
    """A decoder that predicts the codes one at a time, and then their end."""

    def __init__(self, model: "TransformerAE", options: stacks.BlockOptions, codes: int) -> None:
        super().__init__(model, "prior")
        self._stack_input, ids = model._stack_input, Dim("latents", _FIRST_CODE + codes)
        self.embedding = Embedding(self, "embedding", ids, options.hidden)
        self.decoder = stacks.Decoder(self, "decoder", options, has_memory=True)

    def fit(self, codes: Padded, encoded: Padded, context: Context) -> tuple[_Fit, tf.Tensor]:
        """Also returns the number of predictions."""
        ids = tf.pad(tf.where(codes.mask, codes.values + _FIRST_CODE, 0), [[0, 0], [0, 1]])
        ids += _END * tf.one_hot(codes.lengths, tf.shape(ids)[1], dtype=tf.int32)
        mask = Padded(ids, codes.lengths + tf.sign(codes.lengths)).mask
        x = tf.pad(self.embedding(ids[:, :-1], context.dtype), [[0, 0], [1, 0], [0, 0]])
        x, _ = self._run(x, self.decoder.remember(encoded), State.start(), context.over(mask))
        return _fit(x, self.embedding, ids, mask, context), tf.math.count_nonzero(mask)

    def propose(
        self, encoded: Padded, request: SearchRequest, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        context = dataclasses.replace(context, is_step=True)

        def step(ids: tf.Tensor, memory: Any, state: State) -> tuple[tf.Tensor, State]:
            x = self.embedding(ids, context.dtype)
            x, state = self._run(x * tf.cast(state.position > 0, x.dtype), memory, state, context)
            return self.embedding.logits(x[:, 0]), state._replace(position=state.position + 1)

        layout = StateLayout(list(self.inventory.slots.values()), context.dtype)
        stepper = Stepper(step, self.decoder.remember(encoded), layout)
        rules = rules_for(options, _PADDING, [_END])
        return loop.run(kind_of_search(options)(stepper, request, options, rules, [_END]))

    def _run(
        self, x: tf.Tensor, memory: stacks.Memory, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        return self.decoder(self._stack_input(x, state.position, context), memory, state, context)


@registry.register_model("transformer_ae")
class TransformerAE(transformer.TransformerParts, Model):
    """Predicts a short sequence of codes, and from those all of the target at once.

    In training the codes come from the target, one for every `stride` tokens. A target is filled
    up to a multiple of that with ends of sentence.
    """

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        hidden = self.hidden = Dim("hidden_size", hparams.hidden_size)
        self.vocab_dim("inputs")  # It takes no frames.
        self._vocabulary = self.vocabulary_of("targets")
        if not features["targets"].is_sequence:
            raise UserError(f"{type(self).__name__} needs sequences as targets, not class labels.")
        self.embedding, self.head = encoding.target_tables(self, hidden)
        self.embed_inputs = encoding.input_embedding(self, hidden, self.embedding)
        self.stride, options = 2**hparams.num_compress_steps, self.block_options("encoder")
        shallow = dataclasses.replace(options, depth=hparams.num_compress_layers)
        self.encoder = stacks.Encoder(self, "encoder", options)
        self.compressor = stacks.Encoder(self, "compressor", shallow)
        self.compress = Dense(self, "compress", self.stride * hidden, hidden)
        self.bottleneck = make_bottleneck(self, hidden, hparams)
        options = dataclasses.replace(options, depth=hparams.num_prior_layers)
        self.prior = _Prior(self, options, self.bottleneck.num_codes)
        self.decompress = Dense(self, "decompress", hidden, self.stride * hidden)
        self.decoder = stacks.Encoder(self, "decoder", self.block_options("decoder"), True)

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        """The metrics with the target's own codes say so by name. Decoding never sees those."""
        targets, smoothing = batch["targets"], self.hparams.label_smoothing
        codes, code_count, text, text_count = self._fit(batch, context, smoothing)
        is_token = tf.cast(tf.sequence_mask(targets.lengths, tf.shape(text.exact)[1]), tf.float32)
        tokens, code_cost = tf.reduce_sum(is_token), tf.reduce_sum(codes.exact)
        return Outputs(
            {
                "reconstruction": Sum(tf.reduce_sum(text.smoothed), text_count),
                "prior": Sum(self.hparams.prior_scale * code_cost, code_count),
            },
            {
                # It pays for the codes, so the true value is no higher.
                "log_perplexity": Sum(tf.reduce_sum(text.exact * is_token) + code_cost, tokens),
                "reconstruction_accuracy": Sum(tf.reduce_sum(text.right * is_token), tokens),
                "prior_accuracy": Sum(tf.reduce_sum(codes.right), code_count),
            },
        )

    def score(self, batch: Batch, context: Context) -> tf.Tensor:
        """A lower bound: the log-probability of the target together with its own codes."""
        codes, _, text, _ = self._fit(batch, context, 0.0)
        is_token = tf.sequence_mask(batch["targets"].lengths, tf.shape(text.exact)[1], tf.float32)
        return -tf.reduce_sum(text.exact * is_token, 1) - tf.reduce_sum(codes.exact, 1)

    def decode(
        self, batch: Batch, request: SearchRequest, options: DecodeOptions, context: Context
    ) -> Hypotheses:
        """The prior proposes `beam_size` code sequences, and each gives its likeliest tokens.

        A score is the log-probability of the codes and the tokens, over the length penalty.
        """
        if options.min_length:
            raise UserError(f"{type(self).__name__} cannot keep to a min_length.")
        encoded, beam = self._encode(batch, context), options.beam_size
        proposed = self.prior.propose(
            encoded,
            request._replace(limits=self._code_count(request.limits) + 1),
            dataclasses.replace(options, min_length=1, return_beams=True, **_NO_PENALTY),
            context,
        )
        ids = tf.reshape(proposed.ids, [-1, tf.shape(proposed.ids)[2]])
        counts = tf.reshape(proposed.lengths, [-1]) - 1  # Less the end, or a code past the limit.
        codes = Padded(tf.maximum(ids[:, :-1] - _FIRST_CODE, 0), counts)
        x = self._decompress(self.bottleneck.embed(codes.values, context.dtype))
        x = self._run_decoder(x, counts * self.stride, encoded, context)

        log_probs = tf.nn.log_softmax(self.head.logits(tf.reshape(x, [-1, self.hidden.size])))
        log_probs += tf.one_hot(self._vocabulary.pad_id, log_probs.shape[1], -math.inf, 0.0)
        shape = [-1, beam, tf.shape(x)[1]]
        best, ids = (tf.reshape(each, shape) for each in tf.math.top_k(log_probs))
        # The end of the codes ends the output, if no token did.
        is_inside = tf.sequence_mask(tf.reshape(counts * self.stride, [-1, beam]), shape[2] + 1)
        one_more, end = [[0, 0], [0, 0], [0, 1]], self._vocabulary.eos_id
        ids = tf.where(is_inside, tf.pad(ids, one_more), end)
        lengths = tf.argmax(tf.cast(ids == end, tf.int32), 2, tf.int32) + 1
        lengths = tf.minimum(lengths, request.limits[:, None])
        counted = is_inside & tf.sequence_mask(lengths, shape[2] + 1)
        scores = proposed.scores + tf.reduce_sum(tf.where(counted, tf.pad(best, one_more), 0.0), 2)
        return Hypotheses(ids, lengths, scores / length_penalty(lengths, options)).best(beam)

    def _fit(
        self, batch: Batch, context: Context, smoothing: float
    ) -> tuple[_Fit, tf.Tensor, _Fit, tf.Tensor]:
        """How well the codes and the filled target are predicted, each with its count."""
        encoded, targets = self._encode(batch, context), batch["targets"]
        counts, width = self._code_count(targets.lengths), tf.shape(targets.values)[1]
        ids = tf.where(targets.mask, targets.values, end := self._vocabulary.eos_id)
        ids = tf.pad(ids, [[0, 0], [0, -width % self.stride]], constant_values=end)
        filled = Padded(self.embedding(ids, context.dtype), counts * self.stride)
        latents, codes = self._compress(filled, context)
        prior_fit, code_count = self.prior.fit(Padded(codes, counts), encoded, context)

        if context.training and self.hparams.z_dropout:
            draws = tf.random.stateless_uniform(tf.shape(codes), context.next_seed())
            latents *= tf.cast(draws >= self.hparams.z_dropout, latents.dtype)[..., None]
        x, is_predicted = self._decompress(latents), filled.mask
        if context.training and self.hparams.unmasked_percentage:
            # Seeing a few true tokens teaches the decoder how its outputs depend on each other.
            draws = tf.random.stateless_uniform(tf.shape(ids), context.next_seed())
            is_shown = draws < self.hparams.unmasked_percentage
            x = tf.where(is_shown[..., None], filled.values, x)
            is_predicted &= ~is_shown
        x = self._run_decoder(x, filled.lengths, encoded, context)
        text_fit = _fit(x, self.head, ids, is_predicted, context, smoothing)
        return prior_fit, code_count, text_fit, tf.math.count_nonzero(is_predicted)

    def _code_count(self, lengths: tf.Tensor) -> tf.Tensor:
        return (lengths + self.stride - 1) // self.stride

    def _encode(self, batch: Batch, context: Context) -> Padded:
        x, lengths = self.embed_inputs(batch["inputs"], context)
        x = self._stack_input(x, 0, context)
        return self.encoder(Padded(x, lengths), context)

    def _compress(self, targets: Padded, context: Context) -> Quantized:
        x = self._stack_input(targets.values, 0, context)
        x = self.compressor(Padded(x, targets.lengths), context).values
        x = self.compress(tf.reshape(x, [tf.shape(x)[0], -1, self.compress.kernel.shape[0]]))
        return self.bottleneck(Padded(x, targets.lengths // self.stride), context)

    def _decompress(self, latents: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self.decompress(latents), [tf.shape(latents)[0], -1, self.hidden.size])

    def _run_decoder(
        self, x: tf.Tensor, lengths: tf.Tensor, encoded: Padded, context: Context
    ) -> tf.Tensor:
        x = Padded(self._stack_input(x, 0, context), lengths)
        return self.decoder(x, context, self.decoder.remember(encoded)).values


def _latent(hparams: HParams) -> HParams:
    return hparams.include_built_in(BottleneckHParams, LatentHParams)


@registry.register_hparams
def transformer_ae_small() -> HParams:
    """3 layers of width 384 in each stack, and one of 2**14 hashed codes for every 8 tokens."""
    hparams = _latent(transformer.transformer_base())
    hparams.hidden_size = 384
    hparams.num_heads = 4
    hparams.num_hidden_layers = hparams.num_prior_layers = 3
    hparams.batch_size = 2048
    hparams.label_smoothing = 0.0
    hparams.learning_rate_warmup_steps = 4000
    hparams.bottleneck_kind = "semhash"
    hparams.z_size = 14
    hparams.num_compress_steps = 3
    return hparams


@registry.register_hparams
def transformer_ae_tiny() -> HParams:
    """2 layers of width 128 in each stack, and one of 256 codes for every 4 tokens."""
    return _latent(transformer.transformer_tiny())
