"""A reward server that speaks OpenRLHF's protocol, on loopback: python3 server.py [--port N]."""

import argparse
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reward(query: str, prompt: str, label: str) -> float:
    """1 if the completion has the row's answer in it, less a little for each character."""
    completion = query.removeprefix(prompt)
    return (label.lower() in completion.lower()) - len(completion) / 200


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            samples = zip(request["query"], request["prompts"], request["labels"], strict=True)
            body = json.dumps({"rewards": [reward(*sample) for sample in samples]}).encode()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            self.send_error(HTTPStatus.BAD_REQUEST, explain=repr(error))
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # Baton opens several connections at once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=5000, help="0 takes any free one")
    with Server(("127.0.0.1", parser.parse_args().port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}/get_reward", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
