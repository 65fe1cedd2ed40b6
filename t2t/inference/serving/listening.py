"""The socket, and uvicorn on it until a signal comes. This imports no TensorFlow."""

import json
import logging
import signal
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from t2t.errors import UserError

_log = logging.getLogger(__name__)

# A client that does not read its reply must not keep the server from ending.
_FINISHING_SECONDS = 600


def bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused until the model is ready."""
    made = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        made = socket.socket(family, kind, protocol)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind(address)
    except (OSError, UnicodeError) as error:
        if made:
            made.close()
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot listen on {host}, port {port}: {cause}.") from None
    return made


class _Protocol(H11Protocol):
    def send_400_response(self, msg: str) -> None:
        """What is not HTTP gets JSON too."""
        body = json.dumps({"error": msg}).encode()
        head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close"
        self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()


def serve(app: Any, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C it takes no more requests, finishes the open ones, and returns."""
    config = uvicorn.Config(
        app,
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_FINISHING_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has finished, and an orderly stop is no failure.
    before = {
        each: signal.signal(each, server.handle_exit) for each in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        _log.info("Serving on http://%s:%d/", f"[{host}]" if ":" in host else host, port)
        server.run([listener])
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
    _log.info("Stopped.")
