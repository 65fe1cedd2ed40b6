"""The server's page, and the routes of TensorFlow Serving."""

import asyncio
import contextlib
import html
import re
import secrets
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from t2t.errors import excerpt
from t2t.inference.serving import exchanges, openai_routes, page_words, protocol
from t2t.inference.serving.batching import FullError
from t2t.inference.serving.exchanges import as_json
from t2t.inference.serving.service import Input, Service, TooLongError
from t2t.models.decoding import Output
from t2t.search.options import DecodeOptions

# Reading more than this in the event loop would hold up other clients.
_QUICK_BYTES = 2**13
_MODEL = re.compile(r"([^/:]+)(?:/versions/([^/:]+))?(|/metadata|:predict)")


def make_app(service: Service, name: str, max_body_bytes: int) -> Starlette:
    version, options = service.run.step, service.options
    lists = options.return_beams or options.write_beam_scores
    n_best_signatures = protocol.SIGNATURES[not lists :]
    limit_of_text = f" An input may have {service.reader.limit_in_words(options)}."
    limit_of_text *= not service.reader.takes_files
    template = Path(__file__).with_name("page.html").read_text("utf-8")

    async def refusal(request: Request, error: Any) -> Response:
        is_openai = request.url.path in openai_routes.PATHS
        shown = openai_routes.failure(error) if is_openai else _failure(error)
        return as_json(shown, error.status_code, error.headers)

    async def page(request: Request) -> Response:
        nonce = secrets.token_urlsafe()
        values = {"name": name, "model_id": service.run.model_id, "nonce": nonce}
        values |= page_words.of(service) | {"max_bytes": str(max_body_bytes)}
        text = re.sub(r"\{\{(\w+)\}\}", lambda match: html.escape(values[match[1]]), template)
        policy = f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; "
        policy += f"style-src 'nonce-{nonce}'; img-src data:"
        return Response(
            text.encode(errors="replace"), 200, {"Content-Security-Policy": policy}, "text/html"
        )

    async def model(request: Request) -> Response:
        if not (match := _MODEL.fullmatch(request.path_params["rest"])):
            raise HTTPException(404, f"Not found. To predict, POST /v1/models/{name}:predict.")
        if match[1] != name or match[2] not in (None, str(version)):
            asked = excerpt(match[0].removesuffix(match[3]))
            raise HTTPException(
                404, f"There is no model {asked}. This is {name}, version {version}."
            )
        if (request.method == "POST") != (match[3] == ":predict"):
            allowed = "POST" if match[3] == ":predict" else "GET"
            raise HTTPException(405, f"This route takes {allowed}.", {"Allow": allowed})
        if match[3] == ":predict":
            body = await exchanges.body_of(request, max_body_bytes, limit_of_text)
            return await exchanges.unless_gone(request, predict(body))
        if match[3]:
            return as_json(protocol.metadata(name, version, n_best_signatures))
        return as_json(protocol.status(version))

    def prepared(body: bytes) -> tuple[protocol.Query, DecodeOptions, list[Input]]:
        with exchanges.refusing():
            query, inputs = protocol.parse(body), []
            own = service.options_for(query.parameters, query.signature in n_best_signatures)
            if len(query.inputs) > service.max_queue:
                raise TooLongError(f"A request has at most {service.max_queue:,} inputs.")
        if not service.batcher.has_room(len(query.inputs)):
            raise FullError
        for index, instance in enumerate(query.inputs):
            with exchanges.refusing(f"Input {index}: "):
                inputs.append(service.input(protocol.input_of(instance), own))
        return query, own, inputs

    async def predict(body: bytes) -> Response:
        is_quick = len(body) < _QUICK_BYTES
        is_quick &= not (service.reader.takes_files or service.reader.takes_chats)
        with exchanges.working(has_parameters=False):
            query, own, inputs = (
                prepared(body) if is_quick else await asyncio.to_thread(prepared, body)
            )

        def reply(found: list[list[Output]]) -> dict[str, Any]:
            answer = protocol.reply(
                query, found, own.return_beams, service.reader.has_probabilities
            )
            warnings = [
                f"Input {index}: {warning}"
                for index, (given, row) in enumerate(zip(inputs, found, strict=True))
                for warning in (*given.warnings, *_cut_outputs(row))
            ]
            return answer | ({"warnings": warnings} if warnings else {})

        async def events() -> AsyncGenerator[Any, None]:
            with exchanges.working(bool(query.parameters)):
                async with contextlib.aclosing(service.stream(inputs[0], own)) as items:
                    async for each in items:
                        yield {"text": each} if isinstance(each, str) else reply([each])

        if query.streams:
            return await exchanges.as_events(events(), _failure)
        with exchanges.working(bool(query.parameters)):
            return as_json(reply(await service.results(inputs, own)))

    app = Starlette(exception_handlers={HTTPException: refusal})
    app.router.redirect_slashes = False
    app.add_route("/v1/models/{rest:path}", model, ["GET", "POST"])
    app.add_route("/", page)
    openai_routes.add_routes(app, service, name, max_body_bytes)
    return app


def _failure(error: HTTPException) -> dict[str, Any]:
    return {"error": error.detail}


def _cut_outputs(found: list[Output]) -> list[str]:
    cut = [str(rank) for rank, each in enumerate(found, 1) if each.is_cut]
    which = f"Output {', '.join(cut)}" if found[1:] else "The output"
    return [f"{which} reached the length limit, and is cut off."] if cut else []
