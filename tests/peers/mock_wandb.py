"""As much of Weights & Biases' server as its client needs to make, feed and resume a run."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "project", "name": "baton", "entity": {"id": "entity", "name": "team"}}


def answer_query(runs, query, variables, address):
    name = variables.get("name")
    if "upsertBucket" in query:
        name = name or variables["id"]
        bucket = {"id": name, "name": name, "project": PROJECT}
        bucket["historyLineCount"] = len(runs.setdefault(name, []))
        return {"upsertBucket": {"bucket": bucket}}
    if "createRunFiles" in query:
        files = [{"name": file, "uploadUrl": f"{address}/upload"} for file in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
    if "RunResumeStatus" in query:
        bucket = name in runs and {
            "id": name,
            "name": name,
            "historyLineCount": len(runs[name]),
            "historyTail": json.dumps([json.dumps(row) for row in runs[name][-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }
        return {"model": PROJECT | {"bucket": bucket or None}}
    return {"viewer": {"id": "user", "entity": "team"}} if "viewer" in query else {}


@contextlib.contextmanager
def serve_wandb(runs):
    """Gives its address. `runs` gets every row that arrives, under its run's id."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            is_packed = self.headers["Content-Encoding"] == "gzip"
            request, reply = json.loads(gzip.decompress(body) if is_packed else body), {}
            if self.path.endswith("/file_stream"):
                history = request.get("files", {}).get("wandb-history.jsonl", {})
                runs[self.path.split("/")[-2]] += map(json.loads, history.get("content", []))
            else:
                variables = request.get("variables") or {}
                reply["data"] = answer_query(runs, request["query"], variables, address)
            self.answer(reply)

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.answer({})

        def answer(self, reply):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield address
        server.shutdown()
