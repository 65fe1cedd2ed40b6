"""LSTM encoder-decoders, and their hparam sets."""

from typing import Any, NamedTuple

import tensorflow as tf

from t2t import ops, registry
from t2t.backend.plain import add_bias
from t2t.dims import BATCH, Dim
from t2t.errors import UserError
from t2t.features import Features, Padded
from t2t.hparams import Group, HParam, HParams
from t2t.layers import attention
from t2t.layers.dense import Dense
from t2t.layers.dropout import dropout
from t2t.layers.lstm import Lstm, LstmEncoder, open_forget_gate
from t2t.layers.module import Context, glorot
from t2t.models.basic_hparams import Sizes, basic_params1
from t2t.models.model import Model
from t2t.models.stack_options import head_dim
from t2t.models.t2t_model import T2TModel
from t2t.ops.recurrent import LstmState
from t2t.state import State

__all__ = ["lstm_2d_tiny", "lstm_seq2seq_attention_tiny", "lstm_seq2seq_tiny"]


class LstmHParams(Group):
    """LSTM models."""

    lstm_low_memory = HParam(False, effect="training")
    """Trades time for memory, with the same results."""
    grid_size = HParam(96, minimum=1, effect="weights")
    """The units of the 2-D LSTM."""


def make_encoder(model: Model, hidden: Dim) -> LstmEncoder:
    hparams = model.hparams
    if "inputs" not in model.features:
        raise UserError(f"{type(model).__name__} needs a problem with inputs.")
    if hparams.hidden_size % 2:
        raise UserError(f"hidden_size must be even, for two directions, not {hparams.hidden_size}.")
    depth, rate = hparams.num_hidden_layers, hparams.dropout
    return LstmEncoder(model, "encoder", hidden, depth, rate, hparams.lstm_low_memory)


def _for_each_row(memory: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Neighbouring rows of `targets` share a row of memory."""
    rows = tf.shape(targets)[0]
    return tf.gather(memory, tf.range(rows) // (rows // tf.shape(memory)[0]))


@registry.register_model
class LSTMSeq2seq(T2TModel):
    """An LSTM decoder that starts from a bidirectional encoder's state (Sutskever et al., 2014)."""

    incremental = True
    uses_custom_ops = True

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.encoder = make_encoder(self, self.hidden)
        decoder = self.scope("decoder")
        self.decoder = [
            Lstm(
                decoder, f"layer_{i}", self.hidden, self.hidden, low_memory=hparams.lstm_low_memory
            )
            for i in range(hparams.num_hidden_layers)
        ]
        self.slots = [
            [lstm.slot(name, [BATCH, self.hidden]) for name in LstmState._fields]
            for lstm in self.decoder
        ]

    def encode(self, inputs: Padded, context: Context) -> Any:
        return self.encoder(inputs, context)[1]

    def body(
        self, targets: tf.Tensor, memory: Any, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        x, lengths = targets, tf.fill(tf.shape(targets)[:1], tf.shape(targets)[1])
        for lstm, slots, encoded in zip(self.decoder, self.slots, memory, strict=True):
            initial = (
                tf.where(state.position == 0, _for_each_row(first, x), state.read(slot, x))
                for slot, first in zip(slots, encoded, strict=True)
            )
            x, final = lstm(
                Padded(dropout(x, self.hparams.dropout, context), lengths), LstmState(*initial)
            )
            for slot, value in zip(slots, final, strict=True):
                state = state.write(slot, value)
        return dropout(x, self.hparams.dropout, context), state


class _AttentionMemory(NamedTuple):
    finals: list[LstmState]
    keys_values: list[tf.Tensor]
    lengths: tf.Tensor


@registry.register_model
class LSTMSeq2seqAttention(LSTMSeq2seq):
    """The same, with attention from the decoder's outputs (Luong et al., 2015)."""

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        each, head = Dim("heads", hparams.num_heads), head_dim(hparams)
        options = attention.AttentionOptions(
            hidden=self.hidden, heads=each, kv_heads=each, head=head
        )
        self.attention = attention.CrossAttention(self, "attention", options)
        self.combine = Dense(self, "combine", 2 * self.hidden, self.hidden)

    def encode(self, inputs: Padded, context: Context) -> _AttentionMemory:
        encoded, finals = self.encoder(inputs, context)
        keys_values = self.attention.remember(encoded.values)
        return _AttentionMemory(finals, keys_values, encoded.lengths)

    def body(
        self, targets: tf.Tensor, memory: _AttentionMemory, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        x, state = super().body(targets, memory.finals, state, context)
        span = attention.Span.up_to(memory.lengths)
        attended, state = self.attention(x, memory.keys_values, span, state, context)
        return tf.tanh(self.combine(tf.concat([x, attended], 2))), state


@registry.register_model("lstm_2d")
class LSTM2D(T2TModel):
    """A 2-D LSTM with a row for each target and a column for each input (Bahar et al., 2018)."""

    incremental = True
    uses_custom_ops = True

    def __init__(self, hparams: HParams, features: Features) -> None:
        super().__init__(hparams, features)
        self.encoder = make_encoder(self, self.hidden)
        grid, units = self.scope("grid"), Dim("grid_size", hparams.grid_size)
        self.from_inputs = Dense(
            grid, "inputs", self.hidden, 5 * units, bias=False, init=glorot(2.5)
        )
        self.from_targets = Dense(grid, "targets", self.hidden, 5 * units, bias=False)
        self.recurrent_kernel = grid.param("recurrent_kernel", [2 * units, 5 * units], glorot())
        self.bias = grid.param("bias", [5 * units], open_forget_gate(5))
        self.output = Dense(grid, "output", units, self.hidden)
        self.row = [
            grid.slot(name, [BATCH, Dim("input_time"), units]) for name in LstmState._fields
        ]

    def encode(self, inputs: Padded, context: Context) -> Padded:
        encoded, _ = self.encoder(inputs, context)
        projected = self.from_inputs(dropout(encoded.values, self.hparams.dropout, context))
        return Padded(add_bias(projected, self.bias), inputs.lengths)

    def body(
        self, targets: tf.Tensor, memory: Padded, state: State, context: Context
    ) -> tuple[tf.Tensor, State]:
        columns, widths = (_for_each_row(each, targets) for each in memory)
        rows = self.from_targets(dropout(targets, self.hparams.dropout, context))
        saved = [state.read(slot, targets) for slot in self.row]  # Empty at the first position.
        above = [
            tf.pad(x, [[0, 0], [0, tf.shape(columns)[1] - tf.shape(x)[1]], [0, 0]]) for x in saved
        ]
        heights = tf.fill(tf.shape(widths), tf.shape(targets)[1])
        grid, last = ops.lstm_2d(
            rows[:, :, None] + columns[:, None],
            heights,
            widths,
            self.recurrent_kernel,
            LstmState(*above),
        )
        for slot, value in zip(self.row, last, strict=True):
            state = state.write(slot, tf.cast(value, targets.dtype))
        # A row's last point has seen the whole input.
        is_last = tf.one_hot(widths - 1, tf.shape(grid)[2])[:, None, None, :]
        return self.output(tf.cast((is_last @ grid)[:, :, 0], targets.dtype)), state


@registry.register_hparams
def lstm_seq2seq_tiny() -> HParams:
    """1+1 layers of width 192."""
    hparams = basic_params1()
    hparams.hidden_size = 192
    hparams.batch_size = 800
    hparams.min_length_bucket = 4
    hparams.learning_rate_schedule = "constant*linear_warmup*rsqrt_normalized_decay"
    hparams.learning_rate_constant = 0.006
    hparams.learning_rate_warmup_steps = 200
    hparams.include_built_in(Sizes.num_hidden_layers, Sizes.dropout, LstmHParams.lstm_low_memory)
    hparams.num_hidden_layers = 1
    return hparams


@registry.register_hparams
def lstm_seq2seq_attention_tiny() -> HParams:
    """The same, with 2 heads of attention."""
    hparams = lstm_seq2seq_tiny().include_built_in(Sizes.num_heads)
    hparams.num_heads = 2
    return hparams


@registry.register_hparams
def lstm_2d_tiny() -> HParams:
    """One encoder layer of width 128, and a grid of 96 units."""
    hparams = lstm_seq2seq_tiny()
    hparams.hidden_size = 128
    return hparams.include_built_in(LstmHParams.grid_size)
