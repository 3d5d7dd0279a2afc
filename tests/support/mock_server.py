"""A mock of another vendor's OpenAI-compatible server. The model's name in a request picks its behaviour.

    sound      answers correctly
    no usage   answers correctly, but never reports usage
    token ids  answers correctly, with token ids that no other answer has

With any of these names, every second request fails:

    busy       with a 429
    short      with one token too few
    error      with an error event
    cut        without a finish reason
    garbage    with an event that is not JSON
"""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    """Records the requests, and the most that were in flight at once. `lock` guards both."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock = threading.Lock()
        self.requests = []  # (path, headers, body)
        self.in_flight = 0
        self.peak = 0


def _events(behaviour, max_tokens, request_number):
    num_tokens = max_tokens - 1 if behaviour == "short" else max_tokens
    events = [{"choices": [{"text": " the", "delta": None}]} for _ in range(num_tokens)]
    if behaviour == "token ids":
        for position, event in enumerate(events):
            event["choices"][0]["token_ids"] = [1000 * request_number + position]
    if behaviour == "cut":
        return events
    if behaviour == "error":
        return [*events, {"error": {"message": "it broke"}}]
    events[-1]["choices"][0]["finish_reason"] = "length"
    if behaviour != "no usage":
        events.append({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": num_tokens}})
    return events


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        with server.lock:
            server.requests.append((self.path, dict(self.headers), body))
            server.in_flight += 1
            server.peak = max(server.peak, server.in_flight)
            request_number = len(server.requests)
        time.sleep(0.05)
        with server.lock:
            server.in_flight -= 1

        behaviour = body["model"]
        if behaviour not in ("no usage", "token ids") and request_number % 2:
            behaviour = "sound"
        if behaviour == "busy":
            self._answer(429, json.dumps({"error": {"message": "too [busy]"}}))
        elif behaviour == "garbage":
            self._answer(200, "data: <html>\n")
        else:
            max_tokens = body.get("max_tokens") or body["max_completion_tokens"]
            events = _events(behaviour, max_tokens, request_number)
            self._answer(200, "".join(f": ping\r\ndata:{json.dumps(event)}\r\n\r\n" for event in events))

    def _answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_server():
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
