"""The decode hparams."""

import dataclasses
import functools
import secrets
from collections.abc import Mapping
from typing import Any

from t2t.errors import UserError, unknown_name
from t2t.hparams import HParams

_PRECISIONS = ("float32", "bfloat16", "int8")
_DEFAULT_EXTRA_LENGTH = 100
_DEFAULT_INPUT_SIZE = 1024
WIDEST_BEAM = 1024
# The most tokens in one output. A cache that long takes gigabytes at base size.
_LENGTH_LIMIT = 2**16


def _declared() -> HParams:
    """A default that depends on other values is written as 0, or as -1 where 0 has a meaning."""
    hparams = HParams(precision="float32", return_beams=False, write_beam_scores=False)
    hparams.add_hparam("truncate", False)
    hparams.add_hparam("beam_size", 0, minimum=0, below=WIDEST_BEAM + 1)
    hparams.add_hparam("alpha", 0.6, minimum=0, below=10)
    hparams.add_hparam("batch_size", 32, minimum=0)
    hparams.add_hparam("extra_length", -1, minimum=-1, below=_LENGTH_LIMIT)
    hparams.add_hparam("min_length", 0, minimum=0, below=_LENGTH_LIMIT)
    hparams.add_hparam("max_length", 0, minimum=0, below=_LENGTH_LIMIT)
    hparams.add_hparam("max_input_size", 0, minimum=0)
    hparams.add_hparam("temperature", 0.0, minimum=0)
    hparams.add_hparam("top_k", 0, minimum=0)
    hparams.add_hparam("top_p", 1.0)
    hparams.add_hparam("insertion_penalty", 0.0)
    hparams.add_hparam("crops", 1)
    hparams.add_hparam("channel", -1, minimum=-1)
    hparams.add_hparam("seed", -1, minimum=-1, below=2**31)
    return hparams


@dataclasses.dataclass(frozen=True)
class DecodeOptions:
    """Checked decode hparams, with every default resolved. `docs/decoding.md` explains each.

    `unset` names those that nobody gave and whose default depends on the model or the call.
    """

    alpha: float
    batch_size: int
    beam_size: int
    channel: int
    crops: int
    extra_length: int | None
    insertion_penalty: float
    max_input_size: int
    max_length: int | None
    min_length: int
    precision: str
    return_beams: bool
    seed: int
    temperature: float
    top_k: int
    top_p: float
    truncate: bool
    write_beam_scores: bool
    unset: frozenset[str] = frozenset()

    @classmethod
    def create(cls, *texts: str, values: Mapping[str, Any] | None = None) -> "DecodeOptions":
        """Reads each text of `name=value` pairs, then `values`."""
        try:
            given = (
                functools.reduce(HParams.parse, texts, _declared()).override(values or {}).values()
            )
        except UserError as error:
            raise UserError(f"In the decode hparams: {error}") from None
        if given["precision"] not in _PRECISIONS:
            raise unknown_name("decoding precision", given["precision"], _PRECISIONS)
        if given["crops"] not in (1, 14):
            raise UserError(f"crops must be 1 or 14, but is {given['crops']}.")
        if not 0 < given["top_p"] <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, but is {given['top_p']}.")
        if 0 < given["max_length"] < given["min_length"]:
            raise UserError(
                f"min_length ({given['min_length']}) exceeds max_length ({given['max_length']})."
            )
        if given["max_input_size"] == 1:
            raise UserError("max_input_size must be at least 2, but is 1.")
        blanks = {"beam_size": 0, "max_input_size": 0, "seed": -1}
        unset = frozenset(name for name, blank in blanks.items() if given[name] == blank)
        given["max_input_size"] = given["max_input_size"] or _DEFAULT_INPUT_SIZE
        given["seed"] = max(given["seed"], 0)
        if given["top_k"] or given["top_p"] < 1:
            given["temperature"] = given["temperature"] or 1.0
        given["beam_size"] = given["beam_size"] or (1 if given["temperature"] else 4)
        given["batch_size"] = given["batch_size"] or _declared().batch_size
        given["max_length"] = given["max_length"] or None
        if given["extra_length"] < 0:
            given["extra_length"] = None if given["max_length"] else _DEFAULT_EXTRA_LENGTH
        return cls(**given, unset=unset)

    def seeded(self) -> "DecodeOptions":
        """With a fresh seed, unless one was given."""
        seed = secrets.randbelow(2**31) if "seed" in self.unset else self.seed
        return dataclasses.replace(self, seed=seed, unset=self.unset - {"seed"})

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "unset"}

    def output_limit(self, input_length: int) -> int:
        """The most tokens to generate, end of sentence included. It is at least 1."""
        limit = self.max_length or _LENGTH_LIMIT
        if self.extra_length is not None:
            limit = min(limit, max(input_length + self.extra_length, self.min_length + 1))
        return limit
