"""Serves each folder under a root as the data set owner/FOLDER, on loopback."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"


@contextlib.contextmanager
def serve_hub(root):
    """Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            folder = root / re.search("/owner/([^/]+)", path)[1]
            if path.startswith("/api/"):
                files = sorted((p for p in folder.rglob("*") if p.is_file()), reverse=True)
                siblings = [{"rfilename": str(p.relative_to(folder))} for p in files]
                body = json.dumps({"sha": COMMIT, "siblings": siblings}).encode()
            else:
                body = (folder / path.split(COMMIT + "/")[1]).read_bytes()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def hub_variables(address, home):
    """An environment in which that is the hub."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return ours | dict(HF_HOME=str(home), HF_ENDPOINT=address, no_proxy="127.0.0.1")
