"""A loopback HTTP server that serves bytes by range, and fails when told to."""

import http.server
import re
import threading
import zlib


class Server(http.server.ThreadingHTTPServer):
    """``fault(method, number)`` gives the nth request's fate: a status, "stall", "drop", or None."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests, self.sent = {}, 0, 0
        self.fault, self.ranges = lambda method, number: None, True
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


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        fault, data = (
            server.fault(self.command, server.requests),
            server.files.get(self.path.partition("?")[0]),
        )
        if fault == "stall":
            server.closing.wait()
            return
        if isinstance(fault, int) or data is None:
            self.send_error(fault or 404)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.ranges else None
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{zlib.crc32(data)}"')
        self.end_headers()
        if self.command == "GET":
            server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        """Tests count requests instead."""
