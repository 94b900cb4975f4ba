"""The Python package, from scripts whose functions have no module, as a notebook's have none.

test_install.py installs it, and uses it in a real notebook.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from baton import BUILD, SOURCE, read_lines, until
from tool_model import Job, call, write, write_model

PREAMBLE = f"""
from __future__ import annotations
import functools, os, pathlib, threading, time
from typing import Literal
import baton

def job(rows=None, **keys):
    rows = [dict(prompt=text, n=n) for n, text in enumerate("abcd")] if rows is None else rows
    usual = dict(
        task="grpo", device="cpu", output_dir="out", data=dict(train=rows),
        model=pathlib.Path({str(SOURCE / "tests/fixtures/models/qwen2")!r}),
        generation=dict(max_new_tokens=4, samples_per_prompt=2),
        training=dict(steps=2, batch_size=4), rewards=[dict(builtin="length")],
    )
    return usual | keys

def refusal(config):
    try:
        baton.train(config)
    except baton.Error as error:
        return str(error)
"""


def start(folder, code, **options):
    (folder / "script.py").write_text(PREAMBLE + textwrap.dedent(code))
    variables = os.environ | {
        "PYTHONPATH": str(SOURCE / "python"),
        "PATH": f"{BUILD / 'coordinator'}:{os.environ['PATH']}",
    }
    command = [sys.executable, "script.py"]
    return subprocess.Popen(command, cwd=folder, env=variables, text=True, **options)


def run(folder, code):
    script = start(folder, code, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    printed, said = script.communicate(timeout=300)
    assert script.returncode == 0, said
    return printed


def test_rewards_of_every_kind_keep_their_globals_and_closures(tmp_path):
    write(tmp_path / "beside.py", "def imported(completions): return [7] * len(completions)")
    run(
        tmp_path,
        """
        import beside
        SCALE = 10
        def scaled(completions, n): return [helper(one) for one in n]
        def helper(n): return SCALE * n
        def make(value): return lambda completions: [value] * len(completions)
        def given(solution_str, value): return value
        class Judge:
            value = 5
            async def __call__(self, completions): return [self.value] * len(completions)
        config = job(rewards=[
            scaled, make(1), make(2), functools.partial(given, value=3), Judge(), beside.imported,
            {"python": given, "kwargs": {"value": 4}, "name": "own", "weight": 0},
            {"python": "beside.py:imported", "name": "file"},
        ])
        run = baton.train(config)
        assert config["rewards"][0] is scaled and config["data"]["train"][0]["n"] == 0
        assert run.metrics[1]["rewards"] == {
            "scaled": 15, "lambda": 1, "lambda_2": 2, "given": 3, "Judge": 5, "imported": 7,
            "own": 4, "file": 7,
        }, run.metrics
        assert run.final == pathlib.Path("out/final").absolute() and len(run.samples) > 0
        """,
    )
    # The folder is enough to go on without the script.
    command = [BUILD / "coordinator/coordinator", "--config", tmp_path / "out/run.json"]
    subprocess.run([*command, "--set", "training.steps=3"], check=True, cwd="/")
    assert read_lines(tmp_path / "out/metrics.jsonl")[2]["reward"] == 40


EPISODE_CODE = '''
WORDS = {"left": "A wall.", "right": "A door."}

def look(side: Literal["left", "right"]) -> str:
    """Looks.

    Args:
        side: Where to.
    """
    return WORDS[side]

class Room:
    def reset(self, n, **row):
        self.steps = n

    def walk(self, steps: int) -> int:
        """Walks.

        Args:
            steps: How far.
        """
        self.steps += steps
        return self.steps

    def get_reward(self):
        return self.steps

def agent(row, base_url, api_key, model):
    import json, urllib.request
    body = json.dumps({"model": model, "messages": row["prompt"]}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    return reply["usage"]["completion_tokens"] + len(WORDS)
'''


@pytest.mark.parametrize("keys", ["tools=[look], environment=Room", "agent=agent"])
def test_episodes_train_as_they_do_from_a_file(tmp_path, keys):
    write_model(tmp_path / "model", [call("look", side="left"), call("walk", steps=2)])
    write(tmp_path / "code_.py", "from typing import Literal\n" + EPISODE_CODE)
    named = {"tools": [{"python": "code_.py:look"}], "environment": {"python": "code_.py:Room"}}
    named = {"agent": {"python": "code_.py:agent"}} if "agent" in keys else named
    twin = Job(tmp_path, training={"steps": 1}, episodes={"concurrency": 2}, **named)
    twin.run().assert_on_policy()
    config = json.loads(twin.path.read_text()) | {"episodes": {"concurrency": 2}}
    run(tmp_path, EPISODE_CODE + f"baton.train({config!r} | dict(output_dir='out', {keys}))")
    assert (tmp_path / "out/final/model.safetensors").read_bytes() == twin.weights()


def test_rows_in_any_form_give_the_same_preview(tmp_path):
    rows = [{"text": f"Zoë {n}", "n": n} for n in range(3)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed = run(
        tmp_path,
        f"""
        import datasets, numpy
        rows = {rows!r}
        backwards = datasets.Dataset.from_list(rows[::-1])
        lower = datasets.Dataset.from_list([row | dict(text="zoë") for row in rows])
        def restore(batch): return dict(text=[f"Zoë {{n}}" for n in batch["n"]])
        for train in [
            pathlib.Path("rows.jsonl"), rows, [row | dict(n=numpy.int64(1)) for row in rows],
            backwards.select([2, 1, 0]).with_format("numpy"), lower.with_transform(restore),
            [backwards.select([2]), rows[1:]],
        ]:
            baton.preview(dict(task="sft", output_dir="out", model=job()["model"],
                               data=dict(train=train)))
            print("=====")
        mixture = [dict(path=rows, weight=1), dict(path=backwards, weight=2)]
        baton.preview(job(task="sft", data=dict(train=mixture, eval=rows[:2])))
        baton.plan(job())
        """,
    )
    *previews, rest = printed.split("=====\n")
    assert len(previews) == 6 and len(set(previews)) == 1 and "ë 2" in previews[0]
    assert "6 rows kept" in rest and "held out   2 rows" in rest and "grpo: " in rest
    assert not (tmp_path / "out").exists()


def test_a_pipeline_gives_its_last_job(tmp_path):
    run(
        tmp_path,
        """
        run = baton.train(job(pipeline=[
            dict(name="first", task="sft", data=dict(train=[dict(text="abc")] * 4)),
            dict(name="second", model="@first", rewards=lambda completions: [1, 2]),
        ]))
        assert run.final.parent.name == "second" and run.metrics[0]["reward"] == 1.5
        assert "reward" not in baton.Run("out/first").metrics[0]
        """,
    )


def test_mistakes_are_named_and_a_mended_reward_resumes(tmp_path):
    printed = run(
        tmp_path,
        """
        import json
        lock = threading.Lock()
        def ask(): return lock
        def locked(completions): return [ask() for _ in completions]
        def fragile(completions, trainer_state):
            return [1 / (LAST - trainer_state.global_step)] * 2
        LAST = 1
        said = [refusal(config) for config in [
            "run.json", job(output_dir=None), job(training=dict(stpes=1)), job(model=object()),
            job([dict(prompt="a"), "b"]), job([dict(prompt={1})]), job(dict(prompt=["a"])),
            job([dict(prompt="a"), dict(n=1)]), job(rewards=[locked]), job(rewards=[fragile]),
        ]]
        LAST = 2
        assert [line["reward"] for line in baton.train(job(rewards=[fragile])).metrics] == [1, 1]
        assert len(os.listdir("out/python")) == 4
        said.append(refusal(job([dict(prompt="other")] * 4, rewards=[fragile])))
        print(json.dumps(said))
        """,
    )
    expected = [
        "a job is a dict",
        "output_dir must be a path",
        "stpes",
        "model: <object object",
        "data.train[1] is 'b', and a row is a dict",
        "data.train[0]: {1} has no form in JSON",
        "data.train is of the type dict",
        ".jsonl, line 2: ",
        "cannot send locked, which uses ask, which uses lock to",
        "script.py, line 28: ZeroDivisionError",
        "data.train has changed",
    ]
    for message, part in zip(json.loads(printed), expected, strict=True):
        assert part in message and "/dev/stdin" not in message


def test_a_call_that_trains_nothing_leaves_the_runs_functions(tmp_path):
    run(
        tmp_path,
        """
        def score(completions): return [VALUE] * len(completions)
        VALUE = 1
        baton.train(job(rewards=[score]))
        VALUE = 5
        assert refusal(job(rewards=[score], training=dict(steps=3, batch_size=2)))
        baton.train(job(rewards=[score]))
        """,
    )
    out = tmp_path / "out"
    command = [BUILD / "coordinator" / "coordinator", "--config", out / "run.json"]
    subprocess.run([*command, "--set=training.steps=3"], check=True)
    assert [line["reward"] for line in read_lines(out / "metrics.jsonl")] == [1, 1, 1]


def test_runs_differ_in_their_keys_and_not_in_their_folders(tmp_path):
    run(tmp_path, 'for seed in (1, 2): baton.train(job(output_dir=f"out{seed}", seed=seed))')
    command = [BUILD / "tools" / "inspect", tmp_path / "out1", tmp_path / "out2"]
    table = subprocess.check_output(command, text=True)
    assert "seed" in table and "data.train" not in table


def is_locked(path):
    with open(path, "r+") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_job_checkpoints_when_its_script_is_interrupted_or_dies(tmp_path, stop):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def waits(completions, trainer_state):
            if trainer_state.global_step == 1:
                pathlib.Path("waiting").touch()
                time.sleep(1000)
            return [0, 1]
        baton.train(job(rewards=[waits]))
    """
    with start(tmp_path, code, stderr=subprocess.PIPE) as script:
        try:
            until(lambda: (tmp_path / "waiting").exists() or script.poll() is not None)
            second = run(tmp_path, "print(refusal(job()))")
        finally:
            script.send_signal(stop)
        said = script.communicate(timeout=300)[1]
    assert second.startswith("another job is running")
    until(lambda: not is_locked(tmp_path / "out/lock"))
    assert (tmp_path / "out/checkpoints/step-1/checkpoint.json").exists()
    assert stop == signal.SIGKILL or "baton.Interrupted: the same call resumes from" in said


def test_a_wheel_from_another_host_names_the_packages_that_it_lacks(tmp_path):
    (tmp_path / "bin").mkdir()
    write(tmp_path / "empty.c", "int main(void) { return 0; }")
    library = ["cc", "-shared", "empty.c", "-Wl,-soname,libzmq.so.99", "-o", "libzmq.so"]
    program = ["cc", "empty.c", "-Wl,--no-as-needed", "libzmq.so", "-o", "bin/coordinator"]
    for command in (library, program):
        subprocess.run(command, cwd=tmp_path, check=True)
    printed = run(tmp_path, "os.environ['PATH'] = 'bin:/usr/bin:/bin'; print(refusal(job()))")
    assert "missing: libzmq.so.99" in printed and "apt-get install libzmq3-dev;" in printed
