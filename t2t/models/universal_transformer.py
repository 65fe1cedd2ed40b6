"""The Universal Transformer (Dehghani et al., 2019) and its hparam sets."""

import dataclasses
import functools
from typing import Any

from t2t import registry
from t2t.errors import UserError, choose
from t2t.hparams import Group, HParam, HParams
from t2t.layers import positions, recurrence, stacks
from t2t.models import transformer
from t2t.models.classifier import TransformerEncoder
from t2t.models.stack_options import options_from

__all__ = [
    "adaptive_universal_transformer_base",
    "adaptive_universal_transformer_tiny",
    "universal_transformer_base",
    "universal_transformer_tiny",
]

_HALTS = {"basic": False, "act": True}
_ACCUMULATES = {"basic": False, "accumulated": True}
_STEP_SIGNALS: dict[str, Any] = {
    "learned": recurrence.LearnedSteps,
    "sinusoid": recurrence.sinusoid_steps,
}
_TRANSITIONS = {"fc": "", "sepconv": "sepconv"}  # fc leaves the choice to ffn_layer.
_STEP_LIMIT = 129  # The steps are unrolled, and tracing takes about a second for each.


class UniversalHParams(Group, effect="weights", needs="recurrence_type"):
    """The Universal Transformer.

    The Transformer's hparams apply too, except for the numbers of layers.
    """

    models = "universal_transformer or universal_transformer_encoder"

    recurrence_type = HParam("basic", choices=_HALTS)
    """A fixed number of steps, or with `act` each position halts by itself."""
    num_rec_steps = HParam(6, minimum=1, below=_STEP_LIMIT)
    """The steps, under `basic`."""
    num_inrecurrence_layers = HParam(1, minimum=1)
    """The blocks in one step."""
    add_position_timing_signal = HParam(True)
    """Adds the sinusoids before every step. `pos` is therefore `none`."""
    add_step_timing_signal = HParam(True)
    """Adds a vector for the step."""
    step_timing_signal_type = HParam(
        "learned", choices=_STEP_SIGNALS, needs="add_step_timing_signal"
    )
    """The kind of that vector."""
    transformer_ffn_type = HParam("fc", choices=_TRANSITIONS)
    """The transition. `fc` leaves it to `ffn_layer`."""
    act_max_steps = HParam(12, minimum=1, below=_STEP_LIMIT)
    """The most steps, under `act`."""
    act_type = HParam("basic", choices=_ACCUMULATES)
    """After each step the output is `w * state + (1 - w) * output`, or with `accumulated`,
    `w * state + output`."""
    act_epsilon = HParam(0.01, minimum=0, below=1)
    """A position halts once its weights would add up to more than 1 less this."""
    act_halting_bias_init = HParam(1.0, effect="training")
    """A lower bias starts training with more steps."""
    act_loss_weight = HParam(0.01, minimum=0, effect="loss")
    """Scales the ponder cost."""


class _Recurrent(transformer.TransformerParts):
    def block_options(self, stack: str) -> stacks.BlockOptions:
        hparams = self.hparams
        transition = choose("transformer_ffn_type", hparams.transformer_ffn_type, _TRANSITIONS)
        depth = hparams.num_inrecurrence_layers
        options = options_from(hparams, self.hidden, depth, transition)
        return dataclasses.replace(options, recurrence=_recurrence(hparams))


@registry.register_model
class UniversalTransformer(_Recurrent, transformer.Transformer):
    """The Transformer with one block applied many times, and optional halting."""


@registry.register_model
class UniversalTransformerEncoder(_Recurrent, TransformerEncoder):
    """Classifies a text with the Universal Transformer's encoder."""


def _recurrence(hparams: HParams) -> recurrence.RecurrenceOptions:
    if hparams.norm_type == "batch":
        raise UserError("norm_type=batch cannot serve several steps, whose statistics differ.")
    halting = position_signal = step_signal = None
    if choose("recurrence_type", hparams.recurrence_type, _HALTS):
        halting = recurrence.HaltingOptions(
            hparams.act_epsilon,
            hparams.act_halting_bias_init,
            hparams.act_loss_weight,
            choose("act_type", hparams.act_type, _ACCUMULATES),
        )
    if hparams.add_position_timing_signal:
        position_signal = functools.partial(
            positions.add_position_signal, max_offset=hparams.max_position_offset
        )
    if hparams.add_step_timing_signal:
        kind = hparams.step_timing_signal_type
        step_signal = choose("step_timing_signal_type", kind, _STEP_SIGNALS)
    steps = hparams.act_max_steps if halting else hparams.num_rec_steps
    return recurrence.RecurrenceOptions(steps, position_signal, step_signal, halting)


def _recurrent(hparams: HParams) -> HParams:
    hparams.pos = "none"  # The position signal comes before each step instead.
    return hparams.include_built_in(UniversalHParams)


@registry.register_hparams
def universal_transformer_base() -> HParams:
    """One block of width 1,024, applied 6 times."""
    hparams = _recurrent(transformer.transformer_big())
    hparams.batch_size = 4096
    return hparams


@registry.register_hparams
def universal_transformer_tiny() -> HParams:
    """One block of width 128, applied 8 times."""
    hparams = _recurrent(transformer.transformer_tiny())
    hparams.num_rec_steps = 8
    hparams.act_max_steps = 4
    return hparams


@registry.register_hparams
def adaptive_universal_transformer_base() -> HParams:
    """One block of width 1,024. Each position halts within 12 steps."""
    hparams = universal_transformer_base()
    hparams.recurrence_type = "act"
    return hparams


@registry.register_hparams
def adaptive_universal_transformer_tiny() -> HParams:
    """One block of width 128. Each position halts within 4 steps."""
    hparams = universal_transformer_tiny()
    hparams.recurrence_type = "act"
    return hparams
