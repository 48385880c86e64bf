"""--metrics: serves /metrics and /healthz. It reads finished reports, and never takes the monitor's lock."""

from __future__ import annotations

import contextlib
import socket
import socketserver
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from time import monotonic
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest

from .._base import native
from .._base.threads import OwnThread
from .._model.report import Report
from .metrics import Collector

_MOST_CLIENTS = 32
_SHARE_OF_A_CORE = 0.05  # For making the metrics, however often they are asked for.
_METRICS_TYPE, _TEXT_TYPE = "text/plain; version=0.0.4; charset=utf-8", "text/plain; charset=utf-8"


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10.0

    def do_GET(self) -> None:
        status, kind, body = self.server.answer(self.path.partition("?")[0].rstrip("/"))
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        """stderr is the job's log."""


class MetricsServer(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    block_on_close = False
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], reports: Callable[[], list[Report]]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, _Handler)
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        self.url = f"http://{host}:{self.server_address[1]}/metrics"
        self._reports, self._registry = reports, CollectorRegistry()
        self._registry.register(Collector(reports))
        self._clients: list[socket.socket] = []  # The oldest first.
        self._making, self._metrics, self._fresh_until = native.Lock(), b"", 0.0
        OwnThread("metrics", self.serve_forever).start()

    def answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/healthz":
            state = next((report.state for report in self._reports()), "starting")
            return 503 if state in ("stalled", "failed") else 200, _TEXT_TYPE, f"{state}\n".encode()
        if path != "/metrics":
            return 404, _TEXT_TYPE, b"there are /metrics and /healthz\n"
        with self._making:
            if (began := monotonic()) >= self._fresh_until:
                self._metrics = generate_latest(self._registry)
                self._fresh_until = began + (monotonic() - began) / _SHARE_OF_A_CORE
            return 200, _METRICS_TYPE, self._metrics

    def process_request(self, request: Any, client_address: Any) -> None:
        """Clients that connect and say nothing must use up neither our descriptors nor a probe's turn."""
        self._clients = [each for each in self._clients if each.fileno() >= 0] + [request]
        if len(self._clients) > _MOST_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is not worth a traceback in the job's log."""
