"""The Universal Transformer (Dehghani et al., 2019) and its hparam sets."""

import dataclasses
import functools
from typing import Any

from t2t import registry
from t2t.dims import Dim
from t2t.errors import UserError, choose
from t2t.hparams import HParams
from t2t.layers import positions, recurrence, stacks
from t2t.models import transformer
from t2t.models.classifier import TransformerEncoder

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


@registry.register_model
class UniversalTransformer(transformer.Transformer):
    """The Transformer with one block applied many times, and optional halting."""

    def _layout(self, stack: str) -> tuple[stacks.BlockOptions, int]:
        return _recurrent_layout(self.hparams, self.hidden)


@registry.register_model
class UniversalTransformerEncoder(TransformerEncoder):
    """Classifies a text with the Universal Transformer's encoder."""

    def _layout(self, stack: str) -> tuple[stacks.BlockOptions, int]:
        return _recurrent_layout(self.hparams, self.hidden)


def _recurrent_layout(hparams: HParams, hidden: Dim) -> tuple[stacks.BlockOptions, int]:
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
    transition = choose("transformer_ffn_type", hparams.transformer_ffn_type, _TRANSITIONS)
    options = dataclasses.replace(
        transformer.block_options(hparams, hidden, transition),
        recurrence=recurrence.RecurrenceOptions(steps, position_signal, step_signal, halting),
    )
    return options, hparams.num_inrecurrence_layers


def _recurrent(hparams: HParams) -> HParams:
    hparams.pos = "none"  # The position signal comes before each step instead.
    hparams.add_hparam("recurrence_type", "basic")
    hparams.add_hparam("num_rec_steps", 6, minimum=1, below=_STEP_LIMIT)
    hparams.add_hparam("num_inrecurrence_layers", 1, minimum=1)
    hparams.add_hparam("add_position_timing_signal", True)
    hparams.add_hparam("add_step_timing_signal", True)
    hparams.add_hparam("step_timing_signal_type", "learned")
    hparams.add_hparam("transformer_ffn_type", "fc")
    hparams.add_hparam("act_type", "basic")
    hparams.add_hparam("act_max_steps", 12, minimum=1, below=_STEP_LIMIT)
    hparams.add_hparam("act_epsilon", 0.01, minimum=0, below=1)
    hparams.add_hparam("act_halting_bias_init", 1.0)
    hparams.add_hparam("act_loss_weight", 0.01, minimum=0)
    return hparams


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
