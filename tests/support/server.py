"""A real HTTP server on the loopback address, in the tests' process. Each path says how it is to be answered."""

import http.server
import threading
import time
from email.utils import formatdate
from urllib.parse import parse_qsl, urlsplit


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        with server.lock:
            server.arrivals.append((url.path, time.monotonic()))
            server.most = max(server.most, len(server.arrivals) - server.answered)
            is_refused = len(server.times(url.path)) <= int(query.get("refusals", 0))
        time.sleep(0 if is_refused else float(query.get("wait", 0)))
        with server.lock:
            server.answered += 1
        self.send_response(int(query.get("status", 429)) if is_refused else 200)
        if after := query.get("after"):
            self.send_header("Retry-After", formatdate(time.time() + 2, usegmt=True) if after == "date" else after)
        self.send_header("Content-Length", str(len(url.path)))
        self.end_headers()
        self.wfile.write(url.path.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock, self.arrivals, self.answered, self.most = threading.Lock(), [], 0, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def times(self, path):
        return [at for each, at in self.arrivals if each == path]

    def stop(self):
        self.shutdown()
        self.server_close()
