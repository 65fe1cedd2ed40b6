"""The server's routes, and the status that each kind of failure gets."""

import asyncio
import html
import json
import logging
import re
import secrets
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from t2t.errors import UserError, excerpt
from t2t.inference.serving import protocol
from t2t.inference.serving.batching import FullError
from t2t.inference.serving.service import Service, TooLongError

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
    template = Path(__file__).with_name("page.html").read_text("utf-8")

    @app.exception_handler(HTTPException)
    async def refusal(request: Request, error: HTTPException) -> Response:
        return _json({"error": error.detail}, error.status_code, error.headers)

    async def page(request: Request) -> Response:
        nonce = secrets.token_urlsafe()
        values = {"name": name, "model_id": service.run.model_id, "nonce": nonce}
        values["takes"] = "file" if service.takes_files else "text"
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
            return _json(await predict(await _body(request, max_body_bytes)))
        if match[3]:
            return _json(protocol.metadata(name, version, n_best_signatures))
        return _json(protocol.status(version))

    def prepared(body: bytes) -> tuple[protocol.Query, list[Any]]:
        place, examples = "", []
        try:
            query = protocol.parse(body)
            if len(query.inputs) > service.max_queue:
                raise TooLongError(f"A request has at most {service.max_queue:,} inputs.")
            if not service.batcher.has_room(len(query.inputs)):
                raise FullError
            for index, instance in enumerate(query.inputs):
                place = f"Input {index}: "
                examples.append(service.example(protocol.string_of(instance)))
        except UserError as error:
            raise HTTPException(
                413 if isinstance(error, TooLongError) else 400, f"{place}{error}"
            ) from None
        return query, examples

    async def predict(body: bytes) -> dict[str, Any]:
        try:
            is_quick = len(body) < _QUICK_BYTES and not service.takes_files
            query, examples = (
                prepared(body) if is_quick else await asyncio.to_thread(prepared, body)
            )
            is_n_best = query.signature in n_best_signatures
            results = await asyncio.wrap_future(service.batcher.submit(is_n_best, examples))
        except FullError:
            raise HTTPException(503, "The queue is full.", {"Retry-After": "1"}) from None
        except HTTPException:
            raise
        except Exception as error:
            _log.error("A request failed: %s", error)
            raise HTTPException(500, "Decoding failed. The server's log has the cause.") from None
        return protocol.reply(query, results, is_n_best)

    app.add_route("/", page)
    app.add_route("/v1/models/{rest:path}", model, ["GET", "POST"])
    return app


async def _body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body has more than {limit:,} bytes (--max_body_bytes).")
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
