"""--ready-url: whether the job's server answers yet."""

from __future__ import annotations

import base64
import http.client
import re
import socket
from urllib.parse import quote, unquote, urlsplit

_TIMEOUT_SEC = 5.0
_PORTS = {"http": 80, "https": 443, "tcp": 0}
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ReadyUrl:
    def __init__(self, text: str) -> None:
        text = text.strip().strip("\"'")
        # With no scheme, HOST:PORT/PATH means http, as for curl, and HOST:PORT means tcp.
        if "://" not in text and re.search(r":\d", text):
            text = f"{'http' if '/' in text else 'tcp'}://{text}"
        try:
            parts = urlsplit(text)
            self._scheme, host = parts.scheme, parts.hostname or ""
            self._port = _PORTS[self._scheme] if parts.port is None else parts.port
            host.encode("idna")
        except (ValueError, KeyError):
            host = ""
        if not host or not self._port or re.search(r"[\x00-\x20]", host):
            # A password or a query may be secret.
            shown = re.sub(r"(?<=://).*@|\?.*", "", text)
            raise ValueError(f"--ready-url={shown!r:.80} is not http://HOST:PORT/PATH or tcp://HOST:PORT")
        self._host = _LOOPBACK_FOR.get(host, host)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe="/?&=%:+,;@", errors="surrogateescape")
        self._headers = {"User-Agent": "initwatch"}
        if parts.username is not None:
            secret = unquote(f"{parts.username}:{parts.password or ''}").encode(errors="surrogateescape")
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        self.shown = f"{self._scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.status: int | None = None  # Of the last HTTP answer.

    def answers(self) -> bool:
        """For tcp, whether it accepts. For http, whether the status is 2xx or 3xx, as in Kubernetes. Uses no proxy."""
        try:
            if self._scheme == "tcp":
                with socket.create_connection((self._host, self._port), _TIMEOUT_SEC) as client:
                    # With no listener, a socket that is given the same local port connects to itself.
                    return bool(client.getsockname() != client.getpeername())
            kind = http.client.HTTPSConnection if self._scheme == "https" else http.client.HTTPConnection
            connection = kind(self._host, self._port, timeout=_TIMEOUT_SEC)
            try:
                connection.request("GET", self._target, headers=self._headers)
                self.status = connection.getresponse().status
            finally:
                connection.close()
        except (OSError, http.client.HTTPException):
            return False
        return 200 <= self.status < 400
