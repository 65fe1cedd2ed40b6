"""OpenAI's routes for completions, chats and embeddings, with their replies, events and errors."""

import asyncio
import base64
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from t2t.inference.serving import exchanges, openai_requests, transcriptions
from t2t.inference.serving.openai_requests import CHAT, COMPLETIONS, EMBEDDINGS, Asked
from t2t.inference.serving.service import Service
from t2t.models.decoding import Output

PATHS = COMPLETIONS, CHAT, EMBEDDINGS, transcriptions.PATH, "/v1/models"
# A token's text is what it adds to that of so many before it.
_CONTEXT = 8


def failure(error: HTTPException) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    named = {key: getattr(error, key, None) for key in ("param", "code")}
    return {"error": {"message": error.detail, "type": kind, **named}}


def add_routes(app: Starlette, service: Service, name: str, max_body_bytes: int) -> None:
    listed = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "t2t"}

    async def models(request: Request) -> Response:
        return exchanges.as_json({"object": "list", "data": [listed]})

    async def answer(path: str, body: bytes) -> Response:
        with exchanges.working(has_parameters=True):
            asked = await asyncio.to_thread(openai_requests.read, path, body, service, name)
            if path == EMBEDDINGS:
                return exchanges.as_json(await _embeddings(service, asked) | {"model": name})
            completion = _Completion(service, asked, name, path == CHAT)
            if asked.given.get("stream"):
                return await exchanges.as_events(completion.chunks(), failure, "[DONE]")
            return exchanges.as_json(await completion.whole())

    async def post(request: Request) -> Response:
        body = await exchanges.body_of(request, max_body_bytes, "")
        return await exchanges.unless_gone(request, answer(request.url.path, body))

    async def transcribe(request: Request) -> Response:
        body = await exchanges.body_of(request, max_body_bytes, "")
        work = transcriptions.answer(service, name, request, body, failure)
        return await exchanges.unless_gone(request, work)

    app.add_route("/v1/models", models)
    app.add_route(transcriptions.PATH, transcribe, ["POST"])
    for path in COMPLETIONS, CHAT, EMBEDDINGS:
        app.add_route(path, post, ["POST"])


async def _embeddings(service: Service, asked: Asked) -> dict[str, Any]:
    found = await service.results(asked.inputs, asked.options, "embed")
    data, is_packed = [], asked.given.get("encoding_format") == "base64"
    for index, [output] in enumerate(found):
        values = output.values.astype("<f4")
        shown = base64.b64encode(values.tobytes()).decode() if is_packed else values.tolist()
        data.append({"object": "embedding", "index": index, "embedding": shown})
    tokens = sum(len(output.given["inputs"]) for [output] in found)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "usage": usage} | _warnings(asked)


def _warnings(asked: Asked) -> dict[str, Any]:
    inputs = enumerate(asked.inputs[:: asked.choices])
    warnings = [f"Input {index}: {each}" for index, given in inputs for each in given.warnings]
    return {"warnings": warnings} if warnings else {}


class _Completion:
    """The answer to one request for text, whole or in chunks."""

    def __init__(self, service: Service, asked: Asked, name: str, is_chat: bool) -> None:
        self._service, self._asked, self._is_chat = service, asked, is_chat
        self._vocabulary = service.run.model.vocabulary_of("targets")
        self._writes = asked.given.get("max_tokens") != 0
        own = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": own, "created": int(time.time()), "model": name}

    async def whole(self) -> dict[str, Any]:
        inputs, options = self._asked.inputs, self._asked.options
        found: list[list[Output]] = [[] for _ in inputs]
        if self._writes:
            found = await self._service.results(inputs, options)
        outputs = [self._best(index, each) for index, each in enumerate(found)]
        choices = []
        for index, output in enumerate(outputs):
            text = self._echo(index) + output.text
            said = (
                {"message": {"role": "assistant", "content": text}}
                if self._is_chat
                else {"text": text}
            )
            choices.append({"index": index, **said, **await self._ending(output)})
        kind = "chat.completion" if self._is_chat else "text_completion"
        usage = self._usage(outputs)
        return {**self._head, "object": kind, "choices": choices, "usage": usage} | _warnings(
            self._asked
        )

    async def chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        """The choices come one after another. The last chunk of each has its log-probabilities."""
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        head, outputs = self._head | {"object": kind}, []

        def chunk(
            index: int, text: str, role: dict[str, str], ending: Any = None
        ) -> dict[str, Any]:
            said = {"delta": role | {"content": text}} if self._is_chat else {"text": text}
            ending = ending or {"finish_reason": None, "logprobs": None}
            return head | {"choices": [{"index": index, **said, **ending}]}

        for index, given in enumerate(self._asked.inputs):
            found: Any = []
            start, role = self._echo(index), {"role": "assistant"}
            items = self._service.stream(given, self._asked.options, index)
            with exchanges.working(has_parameters=True):
                async with contextlib.aclosing(items):
                    while self._writes and isinstance(found := await anext(items), str):
                        yield chunk(index, start + found, role)
                        start, role = "", {}
                outputs.append(self._best(index, found))
                yield chunk(index, start, role, await self._ending(outputs[-1]))
        if self._asked.given.get("stream_options", {}).get("include_usage"):
            yield head | {"choices": [], "usage": self._usage(outputs)}

    def _best(self, index: int, found: Any) -> Output:
        """A blank input has no output, and nor has one that is only echoed."""
        nothing = Output([], 0.0, "", not self._writes, (), self._asked.inputs[index].example)
        return found[0] if found else nothing

    def _echo(self, index: int) -> str:
        prompt = self._asked.inputs[index].example.get("targets", ())
        return self._vocabulary.decode(prompt) if self._asked.given.get("echo") else ""

    def _usage(self, outputs: Sequence[Output]) -> dict[str, int]:
        read = sum(
            len(ids) for each in outputs[:: self._asked.choices] for ids in each.given.values()
        )
        written = sum(len(each.ids) + len(each.end) for each in outputs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def _ending(self, output: Output) -> dict[str, Any]:
        ending = {"finish_reason": "length" if output.is_cut else "stop", "logprobs": None}
        if not (self._asked.wants_log_probs and output.given):
            return ending
        prompt, ids = [*output.given.get("targets", ())], [*output.ids, *output.end]
        if self._asked.given.get("echo"):
            prompt, ids = [], prompt + ids
        scored = output._replace(ids=ids, end=(), given={**output.given, "targets": prompt})
        decoding, options = self._service.decoding, self._asked.options
        [scores] = await self._service.call(lambda: decoding.log_probs([scored], options))
        scores, tokens = [None] * (len(ids) - len(scores)) + scores, self._tokens(prompt, ids)
        if not self._is_chat:
            return ending | {"logprobs": {"tokens": tokens, "token_logprobs": scores}}
        content = [
            {"token": token, "logprob": score, "bytes": [*token.encode()], "top_logprobs": []}
            for token, score in zip(tokens, scores, strict=True)
        ]
        return ending | {"logprobs": {"content": content}}

    def _tokens(self, prompt: list[int], ids: list[int]) -> list[str]:
        """A character in several tokens belongs to the last. A special token has no text."""

        def text(first: int, end: int) -> str:
            return self._vocabulary.decode(whole[max(first, 0) : end]).rstrip("\ufffd")

        whole = prompt + ids
        places = range(len(prompt), len(whole))
        return [text(i - _CONTEXT, i + 1)[len(text(i - _CONTEXT, i)) :] for i in places]
