"""Baton and huggingface_hub read one environment and share one cache, against a hub on loopback."""

import hashlib
import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from baton import BUILD, SOURCE

NAME = "owner/name"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
WEIGHTS = "model.safetensors"
FILES = {path.name: path.read_bytes() for path in (SOURCE / "tests/fixtures/models/gpt2").iterdir()}


def etag_of(name):
    if name == WEIGHTS:
        return hashlib.sha256(FILES[name]).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(FILES[name]), FILES[name])).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.tokens.append(self.headers["Authorization"])
        name = self.path.rsplit("/", 1)[1]
        if self.path.startswith("/api/"):
            listing = {"sha": COMMIT, "siblings": [{"rfilename": file} for file in FILES]}
            body, etag = json.dumps(listing).encode(), "listing"
        else:
            body, etag = FILES[name], etag_of(name)
        self.send_response(200)
        self.send_header("ETag", f'"{etag}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "HEAD":
            return
        self.server.downloads.append(name)
        self.wfile.write(body[: len(body) // 2])
        if name == WEIGHTS:
            self.server.halfway.wait(timeout=120)
        self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    """With the environment that names it, and nothing of the caller's."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tokens, server.downloads, server.halfway = [], [], threading.Barrier(1)
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.environment = {"HOME": str(tmp_path / "home"), "HF_ENDPOINT": server.endpoint}
        server.cache = tmp_path / "home/.cache/huggingface/hub"
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def start_baton(folder, environment):
    """Planning a job fetches its model."""
    command = [BUILD / "coordinator/coordinator", "--config", folder / "run.json", "--plan"]
    if not (folder / "run.json").exists():
        (folder / "rows.txt").write_text("Hello")
        config = {"task": "sft", "model": NAME, "device": "cpu", "output_dir": "out"}
        (folder / "run.json").write_text(json.dumps(config | {"data": {"train": "rows.txt"}}))
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, cwd=folder, **pipes)


def finish(process, status=0):
    said = process.communicate(timeout=300)[1]
    assert process.returncode == status, said
    return said


def assert_whole(cache):
    scan = huggingface_hub.scan_cache_dir(cache)
    assert not scan.warnings
    (repository,) = scan.repos
    files = repository.refs["main"].files
    assert WEIGHTS in {file.file_name for file in files}
    for file in files:
        assert file.blob_path.read_bytes() == FILES[file.file_name]
    assert not list(Path(cache).rglob("*.baton*"))


SETTINGS = """
import json, os
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers
token = build_hf_headers().get("authorization")
print(json.dumps([os.path.abspath(constants.HF_HUB_CACHE), constants.HF_HUB_OFFLINE, token]))
"""


@pytest.mark.parametrize(
    "variables",
    [
        {"HF_HOME": "~/hf"},
        {"HF_HOME": "$HOME/${PART}/$UNSET", "PART": "a [b]", "HF_TOKEN_PATH": "~/hf/token"},
        {"XDG_CACHE_HOME": "~/caches", "HUGGING_FACE_HUB_TOKEN": "hf_old"},
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_TOKEN": " hf_new\n", "HUGGING_FACE_HUB_TOKEN": "b"},
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "relative"},
        {"HF_TOKEN": "hf_new", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes"},
        {"TRANSFORMERS_OFFLINE": "1"},
        {"TRANSFORMERS_OFFLINE": "1", "HF_HUB_OFFLINE": "0"},
    ],
    ids=" ".join,
)
def test_variables_mean_what_they_mean_to_huggingface_hub(hub, tmp_path, variables):
    (tmp_path / "home/hf").mkdir(parents=True)
    (tmp_path / "home/hf/token").write_text("hf_stored\n")
    environment = hub.environment | variables
    # Without telemetry, huggingface_hub makes no request of its own for the headers.
    quiet = environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    printed = subprocess.check_output([sys.executable, "-c", SETTINGS], env=quiet, cwd=tmp_path)
    cache, offline, token = json.loads(printed)
    said = finish(start_baton(tmp_path, environment), 2 if offline else 0)
    if offline:
        assert "TRANSFORMERS_OFFLINE is set" in said and not hub.tokens
    else:
        assert_whole(cache)
        assert set(hub.tokens) == {token}


def test_a_mirror_with_its_own_certificate(hub, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "trusted/mirror.pem"
    certificate.parent.mkdir()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=m"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request.split() + names, check=True, capture_output=True)
    subprocess.run(["openssl", "rehash", certificate.parent], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = hub.get_request

    def accept_securely():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    hub.get_request = accept_securely
    environment = hub.environment | {"HF_ENDPOINT": hub.endpoint.replace("http:", "https:")}
    assert "set SSL_CERT_FILE" in finish(start_baton(tmp_path, environment), 2)
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        trusted = certificate.parent if variable == "SSL_CERT_DIR" else certificate
        chosen = {variable: str(trusted), "HF_HUB_CACHE": variable}
        finish(start_baton(tmp_path, environment | chosen))
        assert_whole(tmp_path / variable)


@pytest.mark.parametrize("body", ["return 0;", "errno = ENOSYS; return -1;"])
def test_three_jobs_download_at_once_where_flock_does_nothing(hub, tmp_path, body):
    source = f"#include <errno.h>\nint flock(int file, int how) {{ {body} }}"
    library = tmp_path / "flock.so"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=source, text=True, check=True)
    hub.halfway = threading.Barrier(3)
    environment = hub.environment | {"LD_PRELOAD": str(library)}
    for process in [start_baton(tmp_path, environment) for _ in range(3)]:
        finish(process)
    assert hub.downloads.count(WEIGHTS) == 3
    assert_whole(hub.cache)


def test_neither_program_downloads_what_the_other_has(hub, tmp_path):
    download = (
        "import sys, huggingface_hub\n"
        f"for file in sys.argv[1:]: huggingface_hub.hf_hub_download('{NAME}', file)"
    )
    environment = hub.environment | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", download, "config.json"], env=environment, check=True)
    blob = hub.cache / "models--owner--name/blobs" / etag_of(WEIGHTS)
    with_hole = blob.with_suffix(".incomplete")
    with_hole.write_bytes(FILES[WEIGHTS][:100])
    os.truncate(with_hole, len(FILES[WEIGHTS]))
    finish(start_baton(tmp_path, environment))
    subprocess.run([sys.executable, "-c", download, WEIGHTS], env=environment, check=True)
    assert hub.downloads.count("config.json") == hub.downloads.count(WEIGHTS) == 1
    assert with_hole.exists()
    assert_whole(hub.cache)
