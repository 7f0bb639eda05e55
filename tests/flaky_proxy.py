"""An HTTP proxy that injects errors and delay in front of an S3 server. It needs only the standard library.

python tests/flaky_proxy.py --listen 127.0.0.1:9001 --upstream 127.0.0.1:9000
curl -X PUT 127.0.0.1:9001/_fault -d '{"status": 503}'    # the fields of `Fault`; {} ends it
curl 127.0.0.1:9001/_fault                                # how many requests it has hit
"""

import argparse
import contextlib
import http.client
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTROL = "/_fault"  # no bucket can have that name
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


@dataclass
class Fault:
    status: int | None = None
    """Answer with this, in S3's words. Any other than 403, 500 and 503 comes as from a load balancer."""
    code: str | None = None
    """S3's name for the error, if not the usual one for the status."""
    drop: bool = False
    """Close the connection without an answer."""
    cut: bool = False
    """Pass the request on, and close the connection half-way through the answer's body."""
    delay: float = 0
    match: str = ""
    """Only requests whose `METHOD /path` this pattern is found in."""
    times: int | None = None
    """Only so many."""
    once_each: bool = False
    """Only requests that the proxy has not seen before."""
    hits: int = 0


class InBackground:
    """Makes a server serve from a thread while it is entered."""

    request_queue_size = 128

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class FlakyProxy(InBackground, ThreadingHTTPServer):
    def __init__(self, upstream, host="127.0.0.1", port=0):
        super().__init__((host, port), _Handler)
        self.upstream, self.address = upstream, f"{host}:{self.server_port}"
        self.fault, self._lock = Fault(), threading.Lock()
        self.requests = []
        """Each one's `METHOD /path`, and the size of its body."""

    def inject(self, **fields):
        """In place of the fault before. With no fields, all is well again."""
        self.fault = Fault(**fields)
        return self.fault

    def fault_for(self, request, size):
        with self._lock:
            fault, seen = self.fault, any(request == earlier for earlier, _ in self.requests)
            self.requests.append((request, size))
            if not re.search(fault.match, request) or fault.hits == fault.times or (fault.once_each and seen):
                return Fault()
            fault.hits += 1
            return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client was killed, or the server is away
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == CONTROL:
            fault = self.server.inject(**json.loads(body)) if self.command == "PUT" else self.server.fault
            self._answer(200, json.dumps(vars(fault)).encode())
            return
        fault = self.server.fault_for(f"{self.command} {self.path}", len(body))
        time.sleep(fault.delay)
        if fault.drop:
            self.close_connection = True
        elif fault.status:
            code = fault.code or _CODES.get(fault.status)
            error = f"<Error><Code>{code}</Code><Message>injected {fault.status}</Message></Error>"
            self._answer(fault.status, error.encode() if code else b"<html><body>no upstream</body></html>")
        else:
            self._pass_on(body, cut=fault.cut)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _pass_on(self, body, *, cut):
        """With the client's own `Host`, which it has signed."""
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body or None, dict(self.headers))
            answer = upstream.getresponse()
            headers = {name: value for name, value in answer.getheaders() if name.lower() != "transfer-encoding"}
            self._answer(answer.status, answer.read(), headers, cut=cut)

    def _answer(self, status, body, headers=None, *, cut=False):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--listen", required=True, metavar="HOST:PORT")
    parser.add_argument("--upstream", required=True, metavar="HOST:PORT")
    options = parser.parse_args()
    host, _, port = options.listen.rpartition(":")
    FlakyProxy(options.upstream, host, int(port)).serve_forever()
