"""The decode hparams."""

import dataclasses
import functools
import secrets
from collections.abc import Mapping
from typing import Any

from t2t.errors import UserError, unknown_name
from t2t.hparams import Group, HParams, hparam

_PRECISIONS = ("float32", "bfloat16", "int8")
_DEFAULT_EXTRA_LENGTH = 100
_DEFAULT_INPUT_SIZE = 1024
_DEFAULT_BATCH = 32
WIDEST_BEAM = 1024
# The most tokens in one output. A cache that long takes gigabytes at base size.
_LENGTH_LIMIT = 2**16


@dataclasses.dataclass(frozen=True)
class DecodeOptions(Group):
    """Decode hparams.

    A default that depends on other values is declared as 0, or as -1 where 0 has a meaning.
    `create` resolves those, and lists in `unset` the ones that depend on the model or the call.
    One whose effect is "outside" acts outside the graph, so a graph serves for any value of it.
    """

    beam_size: int = hparam(0, minimum=0, below=WIDEST_BEAM + 1)
    """1 is greedy. When sampling, the number of samples, ranked by probability. By default it is
    4, or 1 when sampling, or every class in a classifier's list."""
    alpha: float = hparam(0.6, minimum=0, below=10)
    """A beam's score is its log-probability over `((5 + length) / 6) ** alpha`. A greedy or sampled
    output's is the log-probability."""
    return_beams: bool = hparam(False)
    """Prints all hypotheses, the best first, with tabs between them. Only samples may repeat a
    text."""
    write_beam_scores: bool = hparam(False, effect="outside")
    """Prints each one's score after it, or a class's probability."""
    extra_length: int | None = hparam(-1, minimum=-1, below=_LENGTH_LIMIT, effect="outside")
    """The output may be this many tokens longer than the input. By default it is 100, or no limit
    if `max_length` is set."""
    max_length: int | None = hparam(0, minimum=0, below=_LENGTH_LIMIT, effect="outside")
    """When above 0, the most output tokens, end of sentence included."""
    min_length: int = hparam(0, minimum=0, below=_LENGTH_LIMIT)
    """The fewest output tokens before the end of sentence."""
    max_input_size: int = hparam(0, minimum=0, effect="outside")
    """The most positions of an input, a prompt or a target to score. By default it is 1,024, or the
    run's `max_length` if that is more."""
    truncate: bool = hparam(False, effect="outside")
    """A longer input is cut to its start, and a longer prompt to its end."""
    temperature: float = hparam(0.0, minimum=0)
    """Above 0, outputs are sampled. With `top_k` or `top_p` its default is 1."""
    top_k: int = hparam(0, minimum=0)
    """When above 0, samples from so many of the likeliest tokens."""
    top_p: float = hparam(1.0)
    """Samples from the fewest tokens that hold this share of the probability, after `top_k`."""
    seed: int = hparam(-1, minimum=-1, below=2**31, effect="outside")
    """A line's sample depends on this and on its line number. By default it is fresh at each call,
    and 0 in evaluation."""
    batch_size: int = hparam(_DEFAULT_BATCH, minimum=0, effect="outside")
    """Lines in a batch; fewer where they exceed 128 tokens, or the beam 8."""
    precision: str = hparam("float32", choices=_PRECISIONS)
    """What the matrices are rounded to."""
    insertion_penalty: float = hparam(0.0)
    """The nats that a CTC or HMM model's search charges for each token."""
    channel: int = hparam(-1, minimum=-1, effect="outside")
    """The one channel of a recording to take, from 0. By default it is the run's choice."""
    crops: int = hparam(1)
    """With 14, `resnet` averages the probabilities of several crops."""
    unset: frozenset[str] = frozenset()

    @classmethod
    def create(cls, *texts: str, values: Mapping[str, Any] | None = None) -> "DecodeOptions":
        """Reads each text of `name=value` pairs, then `values`."""
        try:
            hparams = functools.reduce(HParams.parse, texts, HParams().include_built_in(cls))
            given = hparams.override(values or {}).values()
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
        given["batch_size"] = given["batch_size"] or _DEFAULT_BATCH
        given["max_length"] = given["max_length"] or None
        if given["extra_length"] < 0:
            given["extra_length"] = None if given["max_length"] else _DEFAULT_EXTRA_LENGTH
        return cls(**given, unset=unset)

    def seeded(self) -> "DecodeOptions":
        """With a fresh seed, unless one was given."""
        seed = secrets.randbelow(2**31) if "seed" in self.unset else self.seed
        return dataclasses.replace(self, seed=seed, unset=self.unset - {"seed"})

    def in_graph(self) -> "DecodeOptions":
        """The same for all the options that one traced search can serve."""
        outside = {k: x.default for k, x in self.declared.items() if x.effect == "outside"}
        outside |= {"seed": 0, "unset": frozenset()}
        return dataclasses.replace(self, **outside)

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "unset"}

    def output_limit(self, input_length: int) -> int:
        """The most tokens to generate, end of sentence included. It is at least 1."""
        limit = self.max_length or _LENGTH_LIMIT
        if self.extra_length is not None:
            limit = min(limit, max(input_length + self.extra_length, self.min_length + 1))
        return limit
