"""The server's routes, and the status that each kind of failure gets."""

import asyncio
import html
import json
import logging
import re
import secrets
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from t2t.errors import UserError, excerpt
from t2t.inference.predictor import Candidate
from t2t.inference.serving import page_words, protocol
from t2t.inference.serving.batching import FullError
from t2t.inference.serving.service import Input, Service, TooLongError
from t2t.models.decoding import Output
from t2t.search.options import DecodeOptions

_log = logging.getLogger(__name__)

_BODY_SECONDS = 30
# Reading more than this in the event loop would hold up other clients.
_QUICK_BYTES = 2**13
_MODEL = re.compile(r"([^/:]+)(?:/versions/([^/:]+))?(|/metadata|:predict)")


def _json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


def make_app(service: Service, name: str, max_body_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    version, options = service.run.step, service.options
    lists = options.return_beams or options.write_beam_scores
    n_best_signatures = protocol.SIGNATURES[not lists :]
    limit_of_text = f" An input may have {service.reader.limit_in_words(options)}."
    limit_of_text *= not service.reader.takes_files
    template = Path(__file__).with_name("page.html").read_text("utf-8")

    @app.exception_handler(HTTPException)
    async def refusal(request: Request, error: HTTPException) -> Response:
        return _json({"error": error.detail}, error.status_code, error.headers)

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
            body = await _body(request, max_body_bytes, limit_of_text)
            return _json(await _unless_gone(request, predict(body)))
        if match[3]:
            return _json(protocol.metadata(name, version, n_best_signatures))
        return _json(protocol.status(version))

    def prepared(body: bytes) -> tuple[protocol.Query, DecodeOptions, list[Input]]:
        place, inputs = "", []
        try:
            query = protocol.parse(body)
            own = service.options_for(query.parameters, query.signature in n_best_signatures)
            if len(query.inputs) > service.max_queue:
                raise TooLongError(f"A request has at most {service.max_queue:,} inputs.")
            if not service.batcher.has_room(len(query.inputs)):
                raise FullError
            for index, instance in enumerate(query.inputs):
                place = f"Input {index}: "
                inputs.append(service.input(protocol.string_of(instance), own))
        except UserError as error:
            raise HTTPException(
                413 if isinstance(error, TooLongError) else 400, f"{place}{error}"
            ) from None
        return query, own, inputs

    async def predict(body: bytes) -> dict[str, Any]:
        query = None
        try:
            is_quick = len(body) < _QUICK_BYTES and not service.reader.takes_files
            query, own, inputs = (
                prepared(body) if is_quick else await asyncio.to_thread(prepared, body)
            )
            found = await asyncio.wrap_future(service.submit(inputs, own))
        except FullError:
            raise HTTPException(503, "The queue is full.", {"Retry-After": "1"}) from None
        except HTTPException:
            raise
        except Exception as error:
            if isinstance(error, UserError) and query and query.parameters:
                raise HTTPException(400, str(error)) from None  # Such as sampling from CTC.
            _log.error("A request failed: %s", error)
            raise HTTPException(500, "Decoding failed. The server's log has the cause.") from None
        results = [[Candidate(each.text, each.score) for each in row] for row in found]
        reply = protocol.reply(query, results, own.return_beams, service.reader.is_classifier)
        warnings = [
            f"Input {index}: {warning}"
            for index, (given, row) in enumerate(zip(inputs, found, strict=True))
            for warning in (*given.warnings, *_cut_outputs(row))
        ]
        return reply | ({"warnings": warnings} if warnings else {})

    app.add_route("/", page)
    app.add_route("/v1/models/{rest:path}", model, ["GET", "POST"])
    return app


def _cut_outputs(found: list[Output]) -> list[str]:
    cut = [str(rank) for rank, each in enumerate(found, 1) if each.is_cut]
    which = f"Output {', '.join(cut)}" if found[1:] else "The output"
    return [f"{which} reached the length limit, and is cut off."] if cut else []


async def _unless_gone(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Cancels the work if its client leaves. With the body read, only that can be received."""
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise HTTPException(408, "The client has gone.")
    finally:
        task.cancel()
        leaving.cancel()


async def _body(request: Request, limit: int, hint: str) -> bytes:
    message = f"The body has more than {limit:,} bytes (--max_body_bytes).{hint}"
    too_large = HTTPException(413, message)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        message = f"The body did not arrive whole within {_BODY_SECONDS} s."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return bytes(body)
