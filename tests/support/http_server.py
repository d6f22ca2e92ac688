"""An HTTP server on loopback that records its requests. It can also act as a proxy."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.requestline, self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"outside\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def do_CONNECT(self):
        """Whatever the target, the requests in the tunnel are served here."""
        self.server.requests.append((self.requestline, self.headers))
        self.send_response(self.server.tunnel_status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class RecordingServer(ThreadingHTTPServer):
    """Responds with the request's body, or else with "outside"."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_port
        self.requests = []  # pairs of a request line and its headers
        self.tunnel_status = 200
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_request_lines(self):
        return [line.removesuffix(" HTTP/1.1") for line, _ in self.requests]
