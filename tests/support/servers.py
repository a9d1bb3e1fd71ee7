"""Loopback servers: one for HTTP that serves bytes by range and fails when told to, and one for S3."""

import http.server
import re
import select
import threading
import time
import zlib


class Server(http.server.ThreadingHTTPServer):
    """``fault(method, number)`` gives the nth request's fate.

    That is a status, a status with headers, "stall", "drop", "trickle" or None. It may also be a status, headers
    and the chunks of a body, which are sent as they are.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests, self.sent, self.targets, self.stalled = {}, 0, 0, [], set()
        self.fault, self.ranges = lambda method, number: None, True
        self.tag, self.latency = zlib.crc32, 0
        self.longest_range = None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, data):
        self.files[f"/{name}"] = data
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, request, client_address):
        """Clients hang up on stalled requests."""

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class S3Server:
    """moto, with the counts and the latency that ``Server`` has."""

    def __init__(self):
        self.requests = self.sent = self.latency = 0
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self._app = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.access = {
            "key": "test",
            "secret": "test",
            "endpoint_url": f"http://127.0.0.1:{self._server.port}",
        }
        self.access["client_kwargs"] = {"region_name": "eu-west-1"}

    def __call__(self, environ, start_response):
        self.requests += 1
        time.sleep(self.latency)
        body = b"".join(self._app(environ, start_response))
        self.sent += len(body)
        return [body]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        server.targets.append(self.path)
        server.closing.wait(server.latency)
        fault = server.fault(self.command, server.requests)
        data = server.files.get(self.path, server.files.get(self.path.partition("?")[0]))
        if fault == "stall":
            server.stalled.add(self)
            while not (server.closing.is_set() or select.select([self.connection], [], [], 0.02)[0]):
                pass  # Until the client hangs up.
            server.stalled.remove(self)
            return
        if isinstance(fault, tuple) and len(fault) == 3:
            self._start(fault[0], fault[1])
            for chunk in fault[2] if self.command == "GET" else ():
                self.wfile.write(chunk)
            return
        if isinstance(fault, tuple):
            self._start(fault[0], {"Content-Length": 0, **fault[1]})
            return
        if isinstance(fault, int) or data is None:
            self.send_error(fault or 404)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.ranges else None
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        headers = {"ETag": f'"{server.tag(data)}"'}
        if wanted and server.longest_range:
            body = body[: server.longest_range]
        if wanted:
            headers["Content-Range"] = f"bytes {wanted[1]}-{int(wanted[1]) + len(body) - 1}/{len(data)}"
        self._start(206 if wanted else 200, {"Content-Length": len(body), **headers})
        if self.command == "GET":
            server.sent += len(body)
            step = len(body) // 8 + 1 if fault == "trickle" else len(body) + 1
            for at in range(0, len(body), step):
                self.wfile.write(body[: len(body) // 2] if fault == "drop" else body[at : at + step])
                server.closing.wait(0.2 * (fault == "trickle"))

    do_HEAD = do_GET

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        """Tests count requests instead."""
