"""What all routes share: reading a body, answering in JSON or events, and failures' statuses."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from t2t.errors import UserError
from t2t.inference.serving.batching import FullError
from t2t.inference.serving.service import TooLongError

_log = logging.getLogger(__name__)

# A body has so long to arrive, and a second more for each so many bytes that have.
_BODY_SECONDS, _BYTES_A_SECOND = 30, 2**17


def as_json(value: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


async def as_events(
    events: AsyncGenerator[Any, None], failure: Callable[[HTTPException], Any], last: str = ""
) -> Response:
    """Server-sent events. It waits for the first, so that an early failure still has its status."""
    first = await anext(events)

    async def lines() -> AsyncIterator[str]:
        async with contextlib.aclosing(events):
            yield f"data: {json.dumps(first)}\n\n"
            try:
                async for each in events:
                    yield f"data: {json.dumps(each)}\n\n"
            except HTTPException as error:
                yield f"data: {json.dumps(failure(error))}\n\n"
        yield f"data: {last}\n\n" * bool(last)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), 200, headers, "text/event-stream")


@contextlib.contextmanager
def refusing(place: str = "") -> Iterator[None]:
    """For reading a request, where any mistake is the client's."""
    try:
        yield
    except UserError as error:
        status = 413 if isinstance(error, TooLongError) else 400
        raise HTTPException(status, f"{place}{error}") from None


@contextlib.contextmanager
def working(has_parameters: bool) -> Iterator[None]:
    """For running the model. Parameters can ask for what it cannot do, as to sample from CTC."""
    try:
        yield
    except FullError:
        raise HTTPException(503, "The queue is full.", {"Retry-After": "1"}) from None
    except HTTPException:
        raise
    except Exception as error:
        if isinstance(error, UserError) and has_parameters:
            raise HTTPException(400, str(error)) from None
        _log.error("A request failed: %s", error)
        raise HTTPException(500, "Decoding failed. The server's log has the cause.") from None


async def unless_gone(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Cancels the work if its client leaves. With the body read, only that can be received."""
    own = asyncio.current_task()
    assert own

    async def watch() -> None:
        await request.receive()
        own.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if watcher.done() and not own.uncancel():
            raise HTTPException(408, "The client has gone.") from None
        raise
    finally:
        watcher.cancel()


async def body_of(request: Request, limit: int, hint: str) -> bytes:
    message = f"The body has more than {limit:,} bytes (--max_body_bytes).{hint}"
    too_large = HTTPException(413, message)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body, deadline = bytearray(), asyncio.get_running_loop().time() + _BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as clock:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
                if len(body) > _BYTES_A_SECOND:
                    clock.reschedule(deadline + len(body) / _BYTES_A_SECOND)
    except (TimeoutError, ClientDisconnect):
        message = f"The body did not arrive whole within {_BODY_SECONDS} s."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return bytes(body)
