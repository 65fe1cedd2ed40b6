"""The decode hparams."""

import dataclasses
import functools
import math
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from t2t.errors import UserError, excerpt, unknown_name
from t2t.hparams import Group, HParams, hparam

_WORDS: dict[str, tuple[str, ...]] = {"task": ("transcribe", "translate")}
_WORDS |= {"early_stopping": ("false", "true", "never"), "xla_compile": ("auto", "false", "true")}
_OF_A_CALL = {"return_beams", "write_beam_scores", "seed", "max_input_size", "truncate"}
_OF_A_CALL |= {"batch_size", "precision", "channel", "crops", "xla_compile", "use_ema"}
_OF_A_CALL |= {"word_times", "lexicon", "lm"}
_SAMPLING = ("temperature", "top_k", "top_p")
# These are only for a search that adds one token at a time.
RULES = (
    *("repetition_penalty", "no_repeat_ngram_size", "banned_words", "banned_ids", "stop"),
    *("target_prefix", "first_id", "force_end", "renormalize"),
)
# The most strings in each list, and the most characters in one.
_LISTS = {"stop": (64, 1000), "banned_words": (10_000, 100), "banned_ids": (10_000, 1000)}
_LISTS |= {"hotwords": (10_000, 100)}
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
    `create` resolves those, and lists in `unset` all that were not given.
    One whose effect is "outside" acts outside the graph, so a graph serves for any value of it.
    """

    beam_size: int = hparam(0, minimum=0, below=WIDEST_BEAM + 1)
    """1 is greedy. When sampling, the number of samples, ranked by probability. By default it is
    4, or 1 when sampling, or every class in a classifier's list."""
    alpha: float = hparam(0.6, minimum=0, below=10)
    """A beam's score is its log-probability over `((5 + length) / 6) ** alpha`. A greedy or sampled
    output's is the log-probability."""
    length_penalty: float | None = hparam(1.0, minimum=-10, below=10)
    """If it is set, it replaces `alpha`: a beam's score is its log-probability over
    `length ** length_penalty`, and the search keeps to the rules of Transformers."""
    early_stopping: str = hparam("false", choices=_WORDS["early_stopping"])
    """As in Transformers, whose rules it brings too. `true` stops once `beam_size` have ended,
    `false` once none alive beats those at its present length, and `never` once none can."""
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
    max_total_length: int = hparam(0, minimum=0, effect="outside")
    """When above 0, the most tokens of a prompt and its output together. The model's
    `max_positions` is always a limit."""
    repetition_penalty: float = hparam(1.0, minimum=0.01, below=100)
    """Divides the positive score, or multiplies the negative one, of each token in the prompt or
    the output so far. The score is the logit, or in a beam search the log-probability."""
    no_repeat_ngram_size: int = hparam(0, minimum=0, below=101)
    """When above 0, no run of so many tokens repeats one in the prompt or the output."""
    banned_words: tuple[str, ...] = hparam((), is_text=True)
    """None of these is written in the tokens that the vocabulary spells it with. Case counts."""
    banned_ids: tuple[str, ...] = hparam(())
    """The same for ids, or for runs of them with spaces between, as in `[5,7 9]`."""
    stop: tuple[str, ...] = hparam((), effect="outside", is_text=True)
    """The output ends before the first of these strings. In a flag, write one with a comma or a
    margin in double quotes, and a line feed as `\\n`."""
    renormalize: bool = hparam(False)
    """After all rules, the probabilities are made to add up to 1 again."""
    target_prefix: str = hparam("", is_text=True)
    """The output starts with this text."""
    first_id: int = hparam(-1, minimum=-1)
    """With no `target_prefix`, the output starts with this id."""
    force_end: bool = hparam(False)
    """The last token that the length limit allows is the end of sentence."""
    max_input_size: int = hparam(0, minimum=0, effect="outside")
    """The most positions of an input, a prompt or a target to score. By default it is 1,024, or the
    run's `max_length` if that is more, or the model's `max_positions` up to 8,192."""
    truncate: bool = hparam(False, effect="outside")
    """A longer input is cut to its start, and a longer prompt to its end."""
    split_sentences: bool = hparam(False, effect="outside")
    """A text is decoded sentence by sentence, and keeps the spacing between them."""
    part: str = hparam("", effect="outside", is_text=True)
    """The part of a mixture whose prefix goes before each input. Evaluation keeps to it."""
    use_ema: bool = hparam(True, effect="outside")
    """Takes the moving average of the weights, where the run has one."""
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
    xla_compile: str = hparam("auto", choices=_WORDS["xla_compile"])
    """Whether XLA compiles the search. With `auto` it does on a GPU, for a built-in model."""
    insertion_penalty: float = hparam(0.0)
    """The nats that a CTC or HMM model's search charges for each token."""
    channel: int = hparam(-1, minimum=-1, effect="outside")
    """The one channel of a recording to take, from 0. By default it is the run's choice."""
    language: str = hparam("", is_text=True)
    """For Whisper, the code of what is spoken, such as `de`. By default it detects that."""
    task: str = hparam("transcribe", choices=_WORDS["task"])
    """Whisper can also `translate` into English."""
    timestamps: bool = hparam(False)
    """Whisper marks segments with times, as it always does past 30 seconds unless it is tuned."""
    word_times: bool = hparam(False, effect="outside")
    """Finds when each word is spoken. `predict` and the formats with times set it."""
    lexicon: str = hparam("", effect="outside", is_text=True)
    """A file with a word and its tokens on each line. A CTC or HMM model writes only those."""
    lm: str = hparam("", effect="outside", is_text=True)
    """A language model: for a CTC or HMM model an ARPA file, and for one with a decoder a run. By
    default it is the run's own, from `ngram_order`, which `none` turns off."""
    lm_weight: float = hparam(0.5, minimum=0, below=100)
    """Multiplies its log-probabilities."""
    hotwords: tuple[str, ...] = hparam((), effect="outside", is_text=True)
    """Words that a CTC or HMM model is to expect, such as names."""
    hotword_weight: float = hparam(5.0, below=1000, effect="outside")
    """The nats that each of them gains."""
    ctc_weight: float = hparam(0.0, minimum=0, below=1)
    """The share of the CTC head in the score of a `transformer` with a `ctc_loss_weight`."""
    crops: int = hparam(1)
    """With 14, `resnet` averages the probabilities of several crops."""
    unset: frozenset[str] = frozenset()

    @classmethod
    def create(cls, *texts: str, values: Mapping[str, Any] | None = None) -> "DecodeOptions":
        """Reads each text of `name=value` pairs, then `values`."""
        hparams = _parsed(texts, values or {})
        given = hparams.values()
        given |= {name: tuple(x) for name, x in given.items() if isinstance(x, list)}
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
        _check_rules(given)
        blanks = {"beam_size": 0, "max_input_size": 0, "seed": -1}
        unset = frozenset(
            name
            for name in given
            if not hparams.was_assigned(name) or given[name] == blanks.get(name)
        )
        if {"length_penalty", "early_stopping"} <= unset:
            given["length_penalty"] = None
        given["max_input_size"] = given["max_input_size"] or _DEFAULT_INPUT_SIZE
        given["seed"] = max(given["seed"], 0)
        if "temperature" in unset and (given["top_k"] or given["top_p"] < 1):
            given["temperature"] = 1.0
        given["beam_size"] = given["beam_size"] or (1 if given["temperature"] else 4)
        given["batch_size"] = given["batch_size"] or _DEFAULT_BATCH
        given["max_length"] = given["max_length"] or None
        if given["extra_length"] < 0:
            given["extra_length"] = None if given["max_length"] else _DEFAULT_EXTRA_LENGTH
        return cls(**given, unset=unset)

    @classmethod
    def defaults_in(cls, text: str) -> tuple[tuple[str, Any], ...]:
        """What a model's `default_decode_hparams` say. A `top_k` there asks for no sampling."""
        options = cls.create(text)
        if of_a_call := _OF_A_CALL - options.unset:
            raise UserError(f"default_decode_hparams cannot set {min(of_a_call)}.")
        return tuple((k, x) for k, x in options.values().items() if k not in options.unset)

    def under(self, defaults: Iterable[tuple[str, Any]]) -> "DecodeOptions":
        """With a model's defaults, wherever they do not go against what was given."""
        own, given = dict(defaults), self.declared.keys() - self.unset
        is_chosen = given & {*_SAMPLING, "beam_size"}
        samples = self.temperature if is_chosen else own.get("temperature")
        passed_over = {*given, *(["beam_size"] if samples else _SAMPLING)}
        passed_over |= {"length_penalty", "early_stopping"} if "alpha" in given else set()
        passed_over |= {"alpha"} if self.length_penalty is not None else set()
        if "extra_length" in given or (own.get("max_length") or math.inf) < self.min_length:
            passed_over.add("max_length")
        changes = {name: x for name, x in own.items() if name not in passed_over}
        if samples and "beam_size" in self.unset:
            changes["beam_size"] = 1
        if changes.get("max_length"):
            changes.setdefault("extra_length", None)
        if "early_stopping" in changes and self.length_penalty is None:
            changes.setdefault("length_penalty", 1.0)
        return dataclasses.replace(self, **changes)

    def seeded(self) -> "DecodeOptions":
        """With a fresh seed, unless one was given."""
        return dataclasses.replace(self, seed=self.drawn_seed(), unset=self.unset - {"seed"})

    def drawn_seed(self) -> int:
        return secrets.randbelow(2**31) if "seed" in self.unset else self.seed

    def in_graph(self) -> "DecodeOptions":
        """The same for all the options that one traced search can serve."""
        outside = {k: x.default for k, x in self.declared.items() if x.effect == "outside"}
        outside |= {"seed": 0, "unset": frozenset()}
        return dataclasses.replace(self, **outside)

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "unset"}

    def output_limit(self, input_length: int, prompt_length: int = 0) -> int:
        """The most tokens to generate, end of sentence included. It is at least 1."""
        limit = self.max_length or _LENGTH_LIMIT
        if self.extra_length is not None:
            limit = min(limit, max(input_length + self.extra_length, self.min_length + 1))
        return min(limit, max((self.max_total_length or 2**31) - prompt_length, 1))


def _parsed(texts: Iterable[str], values: Mapping[str, Any]) -> HParams:
    values = dict(values)
    values |= {k: str(values[k]) for k in _WORDS if isinstance(values.get(k), bool)}
    values |= {k: os.fspath(x) for k, x in values.items() if isinstance(x, os.PathLike)}
    values |= {"language": ""} if values.get("language", "") is None else {}
    lists = "stop", "banned_words", "hotwords"
    values |= {k: [values[k]] for k in lists if isinstance(values.get(k), str)}
    if isinstance(ids := values.get("banned_ids"), list | tuple):
        values["banned_ids"] = [str(each) for each in ids]
    try:
        hparams = functools.reduce(HParams.parse, texts, HParams().include_built_in(DecodeOptions))
        hparams.inherit_values({"stop": [each.replace(r"\n", "\n") for each in hparams.stop]})
        hparams.override(values)
    except UserError as error:
        raise UserError(f"In the decode hparams: {error}") from None
    hparams.inherit_values({name: hparams.values()[name].lower() for name in (*_WORDS, "language")})
    return hparams


def _check_rules(given: Mapping[str, Any]) -> None:
    for name in (each for each in _WORDS if given[each] not in _WORDS[each]):
        raise unknown_name(name, given[name], _WORDS[name])
    for name, (most, longest) in _LISTS.items():
        if len(given[name]) > most or not all(0 < len(x) <= longest for x in given[name]):
            raise UserError(f"{name} takes up to {most:,} strings of 1 to {longest:,} characters.")
    if odd := [x for x in given["banned_ids"] if not re.fullmatch("[0-9]+( +[0-9]+)*", x)]:
        raise UserError(f"banned_ids takes ids, as in [5,7 9], and not {excerpt(odd[0])}.")
