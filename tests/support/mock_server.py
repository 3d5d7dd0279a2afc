"""Another vendor's OpenAI-compatible server, whose behaviour a test picks by the model's name."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, kind = self.server, body["model"]
        with server.lock:
            server.requests.append((self.path, dict(self.headers), body))
            server.in_flight += 1
            server.peak = max(server.peak, server.in_flight)
            kind = kind if len(server.requests) % 2 == 0 or kind == "no usage" else "sound"
        time.sleep(0.05)
        with server.lock:
            server.in_flight -= 1
        if kind == "busy":
            return self._answer(429, json.dumps({"error": {"message": "too [busy]"}}))
        tokens = body.get("max_tokens") or body["max_completion_tokens"]
        tokens -= kind == "short"
        events = [{"choices": [{"text": " the", "delta": None}]} for _ in range(tokens)]
        if kind == "error":
            events.append({"error": {"message": "it broke"}})
        elif kind != "cut":
            events[-1]["choices"][0]["finish_reason"] = "length"
            usage = {"prompt_tokens": 7, "completion_tokens": tokens}
            events += [] if kind == "no usage" else [{"choices": [], "usage": usage}]
        text = "".join(f": ping\r\ndata:{json.dumps(event)}\r\n\r\n" for event in events)
        self._answer(200, "data: <html>\n" if kind == "garbage" else text)

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_server():
    """Every second request misbehaves as its model's name says."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.in_flight, server.peak, server.lock = [], 0, 0, threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
