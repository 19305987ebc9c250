"""HTTP servers on loopback that keep count of their requests and fail on demand."""

import contextlib
import dataclasses
import email.message
import hashlib
import http.client
import http.server
import re
import threading
import urllib.parse

STALL, HALF = "stall", "half"


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: email.message.Message
    body: bytes
    status: int = 0
    sent_bytes: int = 0

    @property
    def path(self):
        return urllib.parse.unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return self.target.partition("?")[2]


class Server(http.server.ThreadingHTTPServer):
    """`fault(request)` may give STALL, HALF (of the body), a status, or a whole answer: (status, headers, body)."""

    request_queue_size = 512

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.address = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.requests, self.fault, self.closed = [], lambda request: None, threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        with contextlib.suppress(OSError):  # Clients hang up.
            raise


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        if self.server.closed.is_set():  # A client has kept its connection, and a later server has got the port.
            raise ConnectionAbortedError
        request = Request(
            self.command, self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))
        )
        self.server.requests.append(request)
        fault = self.server.fault(request)
        self.close_connection |= fault in (STALL, HALF)
        if fault == STALL:
            self.server.closed.wait()
            return
        answer = self.server.answer(request) if fault in (None, HALF) else fault
        request.status, headers, body = (answer, {}, b"") if isinstance(answer, int) else answer
        self.send_response_only(request.status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        request.sent_bytes = 0 if self.command == "HEAD" else len(body) // (2 if fault == HALF else 1)
        self.end_headers()
        self.wfile.write(body[: request.sent_bytes])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass


def file_answer(request, content, serves_ranges=True):
    headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")
    if not wanted or not serves_ranges:
        return 200, headers, content
    start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
    if start >= len(content):
        return 416, {"Content-Range": f"bytes */{len(content)}"}, b""
    return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}, content[start:stop]


class Site(Server):
    def __init__(self, tls=None):
        super().__init__(tls)
        self.url, self.contents, self.serves_ranges = self.address, {}, True

    def put(self, name, content):
        self.contents[f"/{name}"] = content
        return f"{self.url}/{name}"

    def answer(self, request):
        content = self.contents.get(request.path)
        return 404 if content is None else file_answer(request, content, self.serves_ranges)


class Proxy(Server):
    """Passes requests on as they are, `Host` included, so that their signatures hold."""

    def __init__(self, target):
        super().__init__()
        self._target, self._own = target.removeprefix("http://"), threading.local()

    def answer(self, request):
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection(self._target)
        headers = {name: value for name, value in request.headers.items() if name.lower() != "expect"}
        self._own.connection.request(request.method, request.target, request.body or None, headers)
        response = self._own.connection.getresponse()
        kept = {name.title(): value for name, value in response.getheaders() if name.lower() != "transfer-encoding"}
        return response.status, kept, response.read()
