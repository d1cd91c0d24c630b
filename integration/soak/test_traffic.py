"""The soak test's clients, against a small server of our own, so that they need no GPU."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from integration.granite.clients import HOST
from integration.granite.workload import MAX_LENGTH
from integration.soak import traffic


@contextmanager
def answering(status=200, missing=0):
    """Gives the clients, and the prompt lengths of the requests whose client hung up."""
    abandoned = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt, length = body["token_ids"], body["sampling_params"]["max_tokens"]
            if len(prompt) + length >= MAX_LENGTH:
                assert self.rfile.read() == b""
                abandoned.append(len(prompt))
                return
            self.send_response(status)
            self.end_headers()
            reply = {"choices": [{"token_ids": [0] * (length - missing)}]}
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        # Closing the server then waits for its handlers.
        server.daemon_threads = False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield traffic.Traffic(server.server_port, vocabulary=64), abandoned
        finally:
            server.shutdown()


def test_every_kind_of_request_is_sent_and_cancelled_ones_hang_up(monkeypatch):
    monkeypatch.setattr(traffic, "CROWDS", (4,))
    with answering() as (clients, abandoned):
        counts = clients.run(seconds=1, seed=0)
    assert set(counts) == set(traffic.KINDS)
    assert len(abandoned) == counts["cancelled"]


@pytest.mark.parametrize(
    ("fault", "message"), [({"status": 500}, "answered 500"), ({"missing": 1}, "tokens, expected")]
)
def test_a_bad_answer_stops_the_run(fault, message):
    with answering(**fault) as (clients, _), pytest.raises(RuntimeError, match=message):
        clients.run(seconds=4, seed=0)
