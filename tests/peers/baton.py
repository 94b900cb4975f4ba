"""Runs the coordinator of the build tree that BATON_BUILD names, by default `build`."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BATON_BUILD", SOURCE / "build")).resolve()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def until(condition, seconds=120):
    """Polls. The deadline tells a hang from a slow machine, and measures nothing."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(output_dir, **config):
    """Runs a job, on the CPU unless `config` says otherwise, and returns `output_dir`."""
    path = output_dir.with_name(output_dir.name + ".json")
    path.write_text(json.dumps(dict(output_dir=output_dir, device="cpu") | config, default=str))
    command = [BUILD / "coordinator" / "coordinator", "--config", path]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stderr
    return output_dir
