"""Learning-rate schedules: products of named factors, as in `constant*linear_warmup`."""

import math
from collections.abc import Callable

from t2t.errors import UserError, choose
from t2t.hparams import HParams

# Each takes the hparams, the number of the update and the run's train_steps.
Factor = Callable[[HParams, int, int], float]


def _warmup(hparams: HParams) -> int:
    return max(hparams.learning_rate_warmup_steps, 1)


def _exp_decay(hparams: HParams, step: int, last: int) -> float:
    periods = max(step - hparams.learning_rate_warmup_steps, 0) / hparams.learning_rate_decay_steps
    if hparams.learning_rate_decay_staircase:
        periods = math.floor(periods)
    return hparams.learning_rate_decay_rate**periods


def _cosdecay(hparams: HParams, step: int, last: int) -> float:
    progress = min(step / hparams.learning_rate_decay_steps, 1.0)
    return 1.0 if step <= _warmup(hparams) else 0.5 * (1 + math.cos(math.pi * progress))


def _legacy(hparams: HParams, step: int, last: int) -> float:
    """The schedule of Vaswani et al., times `10 * learning_rate`."""
    if not hparams.optimizer.lower().startswith("adam"):
        raise UserError("learning_rate_schedule=legacy is scaled for Adam. Use other factors.")
    shape = min((step + 1) * _warmup(hparams) ** -1.5, (step + 1) ** -0.5)
    return 10 * hparams.learning_rate * hparams.hidden_size**-0.5 * shape


_FACTORS: dict[str, Factor] = {
    "constant": lambda h, step, last: h.learning_rate_constant,
    "linear_warmup": lambda h, step, last: min(step / _warmup(h), 1.0),
    "rsqrt_decay": lambda h, step, last: max(step, _warmup(h)) ** -0.5,
    "rsqrt_normalized_decay": lambda h, step, last: (_warmup(h) / max(step, _warmup(h))) ** 0.5,
    "rsqrt_hidden_size": lambda h, step, last: h.hidden_size**-0.5,
    "linear_decay": lambda h, step, last: min(max(last - step, 0) / h.learning_rate_decay_steps, 1),
    "exp_decay": _exp_decay,
    "cosdecay": _cosdecay,
    "legacy": _legacy,
}


def learning_rate(hparams: HParams, step: int, train_steps: int, control: float = 1.0) -> float:
    """The rate of update number `step`. The first update is number 1."""
    names = [name.strip() for name in hparams.learning_rate_schedule.split("*")]
    factors = [choose("factor in learning_rate_schedule", name, _FACTORS) for name in names]
    rate = control * math.prod(factor(hparams, step, train_steps) for factor in factors)
    return float(max(rate, hparams.learning_rate_minimum))
