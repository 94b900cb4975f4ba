"""A job keeps its hub commits, against a hub on loopback, and outlasts a slow disk."""

import hashlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from baton import SOURCE, read_lines, run

MODEL = SOURCE / "tests/fixtures/models/llama"
OLD, NEW = "1" * 40, "2" * 40
FILES = {path.name: path.read_bytes() for path in MODEL.iterdir()} | {"rows.txt": b"One\nTwo\n"}
COMMITS = {
    OLD: FILES,
    NEW: FILES | {"rows.txt": b"Three\n", "config.json": FILES["config.json"] + b"\n"},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        *_, revision, name = self.path.split("/")
        if self.path.startswith("/api/"):
            commit = name if name in COMMITS else self.server.main
            body = json.dumps(
                dict(sha=commit, siblings=[dict(rfilename=f) for f in FILES])
            ).encode()
        else:
            body = COMMITS[revision][name]
        self.send_response(200)
        self.send_header("ETag", hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        server.main = OLD
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_job_resumes_at_the_commits_that_it_started_from(tmp_path, hub):
    def train(name, steps):
        data = dict(train="hf://datasets/owner/rows/rows.txt")
        training = dict(steps=steps, batch_size=1)
        output = run(tmp_path / name, task="sft", model="owner/name", data=data, training=training)
        return (output / "final/model.safetensors").read_bytes()

    ref = tmp_path / "cache/models--owner--name/refs/main"
    expected = train("whole", 3)
    train("job", 1)
    hub.main = NEW
    train("job", 2)
    assert ref.read_text() == OLD
    assert train("new", 3) != expected
    assert ref.read_text() == NEW
    assert train("job", 3) == expected


SLOW_FSYNC = """
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int fsync(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "model.safetensors"))
        sleep(7);
    return fdatasync(descriptor);
}
"""


def test_an_export_that_waits_for_the_disk_is_not_taken_for_dead(tmp_path, monkeypatch):
    library = tmp_path / "slow.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=SLOW_FSYNC, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")
    output = run(tmp_path / "export", task="export", model=MODEL, cluster=dict(timeout_seconds=6))
    assert "death" not in [line["event"] for line in read_lines(output / "events.jsonl")]
