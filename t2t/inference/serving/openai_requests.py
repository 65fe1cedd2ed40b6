"""What a request to one of OpenAI's routes asks for. A key that would be ignored is refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from t2t.data_generators.vocabularies import chats
from t2t.errors import UserError, excerpt, unknown_name
from t2t.inference.serving import protocol
from t2t.inference.serving.service import PARAMETERS, Input, Service, TooLongError
from t2t.models import abilities
from t2t.search.options import DecodeOptions

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
_MOST_CHOICES = 128
# These change no answer.
_NOTES = "model", "user", "metadata", "store", "service_tier", "safety_identifier"
_OF_TEXTS = "max_tokens", "n", "stream", "stream_options", "logprobs", *PARAMETERS
_KEYS = {
    COMPLETIONS: ("prompt", "echo", *_OF_TEXTS),
    CHAT: ("messages", "max_completion_tokens", *_OF_TEXTS),
    EMBEDDINGS: ("input", "encoding_format", "dimensions", "truncate"),
}
# Clients send these, and with just these values they ask for nothing.
_IDLE: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("logit_bias", "tools", "functions", "suffix"), ({}, [], "")),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "best_of": (1,),
}


class RefusalError(HTTPException):
    def __init__(
        self, message: object, param: str | None, code: str = "", status: int = 400
    ) -> None:
        super().__init__(status, str(message))
        self.param, self.code = param, code or None


class Asked(NamedTuple):
    """`inputs` has each prompt once for each of its `choices`."""

    options: DecodeOptions
    inputs: list[Input]
    choices: int
    given: Mapping[str, Any]

    @property
    def wants_log_probs(self) -> bool:
        return self.given.get("logprobs", False) is not False


def read(path: str, body: bytes, service: Service, name: str) -> Asked:
    main = _KEYS[path][0]
    try:
        given = _keys(path, protocol.loaded(body), name)
        _check_model(path, service, given)
        options = service.options_for(_parameters(given), is_n_best=False)
    except UserError as error:
        raise RefusalError(error, None) from None
    try:
        items = [chats.checked(given.get(main))] if path == CHAT else _texts(given.get(main))
        if len(items) * (count := given.get("n", 1)) > service.max_queue:
            raise UserError(f"A request has at most {service.max_queue:,} inputs and choices.")
        inputs = [service.input(each, options, keeps_blank=path == EMBEDDINGS) for each in items]
    except UserError as error:
        code = "context_length_exceeded" * isinstance(error, TooLongError)
        raise RefusalError(error, main, code) from None
    return Asked(options, [each for each in inputs for _ in range(count)], count, given)


def _keys(path: str, given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UserError("The body must be a JSON object.")
    given = {key: value for key, value in given.items() if value is not None}
    if given.get("model", name) != name:
        message = f"There is no model {excerpt(given['model'])}. This is {name}."
        raise RefusalError(message, "model", "model_not_found", 404)
    for key in sorted(given.keys() - {*_KEYS[path], *_NOTES}):
        if key not in _IDLE:
            raise RefusalError(unknown_name("key", key, _KEYS[path]), key, "unknown_parameter")
        if given[key] not in _IDLE[key]:
            message = f"t2t does not support {key} = {excerpt(given[key])}."
            raise RefusalError(message, key, "unsupported_parameter")
    least = 0 if given.get("echo") else 1
    for key, allowed in {
        **dict.fromkeys(("stream", "echo"), (False, True)),
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), range(least, 2**31)),
        "n": range(1, _MOST_CHOICES + 1),
        "seed": range(-(2**63), 2**63),
        "logprobs": (False, True) if path == CHAT else range(21),
        "encoding_format": ("float", "base64"),
    }.items():
        if key in given and not (type(given[key]) is type(allowed[0]) and given[key] in allowed):
            wanted = (
                f"from {allowed[0]} to {allowed[-1]}"
                if isinstance(allowed, range)
                else f"{allowed[0]} or {allowed[1]}".lower()
            )
            raise RefusalError(f"{key} must be {wanted}, but is {excerpt(given[key])}.", key)
    if not isinstance(given.get("stream_options", {}), dict):
        raise RefusalError("stream_options must be an object.", "stream_options")
    return given


def _check_model(path: str, service: Service, given: Mapping[str, Any]) -> None:
    model, reader = service.run.model, service.reader
    if reader.takes_files:
        raise UserError(f"{path} is for models of text, and this one takes files.")
    if path == EMBEDDINGS:
        abilities.require(model, abilities.Embeds, path)
        if given.get("dimensions", width := model.hparams.hidden_size) != width:
            raise RefusalError(f"This model's vectors have {width} dimensions.", "dimensions")
    elif reader.is_classifier or isinstance(model, abilities.Embeds):
        raise UserError(f"{path} is for models that write text. This one has the route :predict.")
    elif given.get("echo") and reader.has_inputs:
        raise RefusalError("echo is for language models.", "echo")
    elif given.get("logprobs", False) is not False:
        abilities.require(model, abilities.ScoresTokens, "logprobs")


def _parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """The decode hparams. What is not given is as the server and the checkpoint have it."""
    own = {key: value for key, value in given.items() if key in PARAMETERS}
    if most := given.get("max_completion_tokens") or given.get("max_tokens"):
        own["max_length"] = most
    if "seed" in own:
        own["seed"] %= 2**31
    if own.get("temperature"):  # A wider beam would keep the best of several samples.
        own.setdefault("beam_size", 1)
    return own


def _texts(given: Any) -> list[Any]:
    """A text, ids, or a list of either."""

    def are_ids(x: Any) -> bool:
        return isinstance(x, list) and bool(x) and all(type(each) is int for each in x)

    items = given if isinstance(given, list) and not are_ids(given) else [given]
    if not items or not all(isinstance(each, str) or are_ids(each) for each in items):
        raise UserError(f"It must be a text, ids, or a list of either, but is {excerpt(given)}.")
    return [each if isinstance(each, str) else {"ids": each} for each in items]
