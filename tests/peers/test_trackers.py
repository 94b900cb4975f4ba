"""Weights & Biases' real client and a real MLflow server hold each figure of a job once."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import baton
import pytest
import requests
from mock_wandb import serve_wandb
from wandb.proto import wandb_internal_pb2 as records

FIXTURES = baton.SOURCE / "tests" / "fixtures"
QUIET = {  # no telemetry, and no look at the host
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "no_proxy": "127.0.0.1",
}
REWARD = """
import pathlib, time

def length(completions, trainer_state, **_):
    while pathlib.Path("hold").read_text() == str(trainer_state.global_step):
        pathlib.Path("held").touch()
        time.sleep(0.02)
    return [len(text) for text in completions]
"""


def environment(home, **variables):
    ours = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "MLFLOW_", "XDG_"))}
    return ours | QUIET | {"HOME": str(home), "WANDB_MODE": "offline"} | variables


class Job:
    """Eight steps, with a checkpoint after every third."""

    def __init__(self, folder, trackers, **variables):
        self.folder, self.output = folder, folder / "run"
        self.variables = environment(folder, **variables)
        (folder / "reward.py").write_text(REWARD)
        self.hold_after("")
        reward = {"python": "reward.py:length", "name": "größe (%)", "kwargs": {"key": "hush"}}
        config = dict(task="grpo", device="cpu", output_dir="run", rewards=[reward])
        config |= dict(
            model=str(FIXTURES / "models" / "llama"),
            data=dict(
                train=str(FIXTURES / "jobs" / "prompts.jsonl"), eval_fraction=0.2, chat=False
            ),
            generation=dict(max_new_tokens=4, samples_per_prompt=2),
            training=dict(steps=8, batch_size=1),
            checkpoint=dict(every=3),
            eval=dict(every=3),
            log=dict(trackers=trackers, interpreter=sys.executable),
        )
        (folder / "job.json").write_text(json.dumps(config))

    @contextlib.contextmanager
    def start(self, *settings):
        command = [baton.BUILD / "coordinator" / "coordinator", "--config", "job.json"]
        command += [f"--set={setting}" for setting in settings]
        with open(self.folder / "stderr", "w") as stderr:
            process = subprocess.Popen(command, cwd=self.folder, env=self.variables, stderr=stderr)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def run(self, *settings, status=0):
        with self.start(*settings) as process:
            assert process.wait(300) == status, self.said()
        return self

    def hold_after(self, step):
        (self.folder / "next").write_text(str(step))
        (self.folder / "next").replace(self.folder / "hold")

    @contextlib.contextmanager
    def held(self):
        """After its fifth step. Leaving kills it."""
        self.hold_after(5)
        with self.start() as process:
            baton.until((self.folder / "held").exists)
            yield process
        self.hold_after("")

    def said(self):
        return (self.folder / "stderr").read_text()

    def warnings(self):
        events = baton.read_lines(self.output / "events.jsonl")
        return [e["message"] for e in events if e["event"] == "warning" and "kind" not in e]

    def run_id(self, tracker):
        baton.until(lambda: f"\n{tracker} " in self.said())
        return (self.output / f"{tracker}.run-id").read_text().strip()

    def assert_held_once(self, series, reward_name="größe (%)"):
        """`series` has the (step, value) pairs of each name. A repeated step takes another time."""
        expected = {}
        for file, prefix in [("metrics.jsonl", ""), ("eval.jsonl", "eval/")]:
            for line in baton.read_lines(self.output / file):
                for name, value in flatten(line, prefix):
                    close = pytest.approx(value, abs=float("inf") if "second" in name else 1e-6)
                    name = name.replace("größe (%)", reward_name)
                    expected.setdefault(name, []).append((line["step"], close))
        assert {"train/loss", f"rewards/{reward_name}", "eval/reward"} <= expected.keys()
        assert series == expected


def flatten(line, prefix):
    for key, value in line.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}/")
        elif key != "step" and value is not None:
            yield (prefix or "train/") + key, value


def series_of(rows):
    series = {}
    for row in rows:
        for name in row.keys() - {"_step", "_runtime", "_timestamp"}:
            series.setdefault(name, []).append((row["_step"], row[name]))
    return series


def read_records(path):
    """A LevelDB log: blocks of 32 KiB, in which a record may be cut into several fragments."""
    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<4xHB", data, at)
        whole += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # the only fragment, or the last
            yield records.Record.FromString(whole)
            whole = b""


def members(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_offline_after_a_kill(tmp_path):
    job = Job(tmp_path, ["wandb"])
    with job.held():
        first_id = job.run_id("wandb")
    assert "checkpoints/step-3" in job.run().said() and not job.warnings()

    (path,) = job.output.glob("wandb/offline-run-*/*.wandb")  # all that `wandb sync` would send
    found = list(read_records(path))
    rows = [members(record.history.item) for record in found if record.HasField("history")]
    job.assert_held_once(series_of(rows))
    run = next(record.run for record in found if record.HasField("run"))
    assert (run.run_id, run.project, run.display_name) == (first_id, "baton", "run")
    assert members(run.config.update)["training.steps"] == 8 and b"hush" not in path.read_bytes()


def test_wandb_online_after_a_kill(tmp_path):
    runs = {}
    with serve_wandb(runs) as address:
        variables = dict(WANDB_MODE="online", WANDB_BASE_URL=address, WANDB_API_KEY="k" * 40)
        job = Job(tmp_path, ["wandb"], WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL="0.1", **variables)
        with job.held():
            run_id = job.run_id("wandb")
            baton.until(lambda: any(row["_step"] == 4 for row in runs[run_id]))
        assert not job.run().warnings()
    assert list(runs) == [run_id]
    job.assert_held_once(series_of(runs[run_id]))


class MlflowServer:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        self.session = requests.Session()
        self.session.trust_env = False

    def get(self, what, **query):
        return self.session.get(f"{self.address}/api/2.0/mlflow/{what}", params=query).json()

    def post(self, what, **body):
        self.session.post(f"{self.address}/api/2.0/mlflow/{what}", json=body).raise_for_status()

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.get("experiments/get", experiment_id=0)

    def run(self, run_id):
        return self.get("runs/get", run_id=run_id)["run"]

    def history(self, run_id, key):
        reply = self.get("metrics/get-history", run_id=run_id, metric_key=key, max_results=1000)
        return sorted((int(one["step"]), one["value"]) for one in reply.get("metrics", []))

    def series(self, run_id):
        keys = [metric["key"] for metric in self.run(run_id)["data"]["metrics"]]
        return {key: self.history(run_id, key) for key in keys}


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), baton.free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", "--backend-store-uri=sqlite:///runs.db"]
    variables = environment(folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True) as process:
        try:
            server = MlflowServer(port)
            baton.until(server.is_up, 300)
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_mlflow_after_a_kill(tmp_path, mlflow):
    job = Job(tmp_path, ["mlflow"], MLFLOW_TRACKING_URI=mlflow.address)
    with job.held():
        run_id = job.run_id("mlflow")
        baton.until(lambda: len(mlflow.history(run_id, "train/loss")) == 5)
    assert "checkpoints/step-3" in job.run("training.steps=9").said() and not job.warnings()

    job.assert_held_once(mlflow.series(run_id), "größe ___")
    run = mlflow.run(run_id)
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "run")
    assert {"key": "task", "value": "grpo"} in run["data"]["params"] and "hush" not in str(run)


def test_mlflow_joins_late_and_gets_what_it_has_refused(tmp_path, mlflow):
    """It refuses figures for as long as their run is deleted."""
    job = Job(tmp_path, ["mlflow"], MLFLOW_TRACKING_URI=mlflow.address)
    job.run("training.steps=2", "log.trackers=null")
    with job.held() as process:
        run_id = job.run_id("mlflow")
        baton.until(lambda: len(mlflow.history(run_id, "train/loss")) == 5)
        mlflow.post("runs/delete", run_id=run_id)
        job.hold_after(7)
        baton.until(lambda: "trying again" in job.said())
        mlflow.post("runs/restore", run_id=run_id)
        job.hold_after("")
        assert process.wait(120) == 0
    job.assert_held_once(mlflow.series(run_id), "größe ___")
    assert len(job.warnings()) == 1


def test_a_tracker_that_hangs_holds_up_no_step(tmp_path):
    """This one reads nothing, and the job has more for it than a pipe holds."""
    (tmp_path / "hang").write_text("#!/bin/sh\necho $$ >pid\nexec sleep 1000000\n")
    (tmp_path / "hang").chmod(0o755)
    job = Job(tmp_path, ["wandb"])
    settings = ["log.interpreter=./hang", "log.flush_seconds=1e6", "training.steps=100"]
    with job.start(*settings, "eval.every=0", "checkpoint.every=0") as process:
        baton.until(lambda: "for the trackers" in job.said())
        assert (job.output / "final").is_dir() and not job.warnings()
        assert (job.output / "metrics.jsonl").stat().st_size > 1 << 16
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    assert "wandb: it has not finished" in job.warnings()[0]
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_the_wait_for_a_server_that_never_answers_ends(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        job = Job(tmp_path, ["mlflow"], MLFLOW_TRACKING_URI=address)
        job.hold_after(5)
        server.settimeout(120)
        with job.start("log.flush_seconds=0.1") as process, server.accept()[0]:
            job.hold_after("")
            assert process.wait(120) == 0
    (warning,) = job.warnings()
    assert "mlflow: it has not finished" in warning and "log.flush_seconds" in warning


@pytest.mark.parametrize(
    ("interpreter", "cause"),
    [
        ("./bare", "No module named 'wandb'; install it for"),
        ("./missing", "set log.interpreter"),
        ("/bin/false", "exited with status 1"),
    ],
)
def test_a_tracker_that_fails_is_a_warning(tmp_path, interpreter, cause):
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (tmp_path / "bare").chmod(0o755)
    job = Job(tmp_path, ["wandb"]).run(f"log.interpreter={interpreter}", "training.steps=1")
    (warning,) = job.warnings()
    assert warning.startswith("wandb: going on without it") and cause in warning


def test_a_job_that_starts_afresh_forgets_its_run(tmp_path):
    job = Job(tmp_path, [])
    job.output.mkdir()
    (job.output / "mlflow.run-id").write_text("of another experiment")
    assert not (job.run("training.steps=1").output / "mlflow.run-id").exists()


def test_an_unknown_tracker_is_refused(tmp_path):
    said = Job(tmp_path, ["mlflow", "wanb"]).run(status=2).said()
    assert "log.trackers" in said and 'not "wanb"' in said and 'did you mean "wandb"?' in said
