"""Agents, with the `openai` client and smolagents, and what holds for every kind of episode."""

import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import baton
import pytest
from gpu import needs_gpu
from tool_model import Job, call, turns_of, write, write_model

WORDS = ["red! ", "green! ", "blue! "]

DEVICES = [
    pytest.param({}, id="cpu"),
    pytest.param(dict(device="cuda", ranks_per_node=1, memory_gb=4), id="cuda", marks=needs_gpu),
]

BRANCHING_AGENT = """
    import asyncio, json, os
    import openai.resources.chat

    clients = []  # making one is slow

    async def run(row, model):
        clients[:] = clients or [openai.AsyncOpenAI()]
        client, drawn = clients[0].with_options(api_key=os.environ["OPENAI_API_KEY"]), []

        async def say(*messages):
            reply = await client.chat.completions.create(
                model=model, messages=messages, extra_body={"return_token_ids": True}
            )
            drawn.append([reply.prompt_token_ids, reply.choices[0].token_ids])
            return {"role": "assistant", "content": reply.choices[0].message.content}

        def user(text):
            return {"role": "user", "content": text}

        first = await say(*row["prompt"])
        more = await asyncio.gather(*(say(*row["prompt"], first, user(text)) for text in "ab"))
        if first["content"]:
            await say(user("In short: " + first["content"]))
        with open("drawn.jsonl", "a") as file:
            file.write(json.dumps(drawn) + "\\n")
        return {"reward": sum(len(turn["content"]) for turn in (first, *more)) / 10, "side": 2}
"""


def episodes_of(samples):
    episodes = defaultdict(list)
    for line in samples:
        episodes[line["step"], line["row"], line["sample"]].append(line)
    return episodes


def trained_turns(line):
    """Each as (its context, its ids)."""
    ids, trained = line["completion_ids"], [0, *line["trained"]]
    starts = [i for i in range(len(ids)) if trained[i + 1] and not trained[i]]
    return [
        [line["prompt_ids"] + ids[:i], turn] for i, turn in zip(starts, turns_of(line), strict=True)
    ]


def branching_job(folder, **config):
    write_model(folder / "model", WORDS)
    write(folder / "agent.py", BRANCHING_AGENT)
    return Job(
        folder,
        agent={"python": "agent.py:run"},
        training={"batch_size": 2},
        episodes={"concurrency": 2},
        **config,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_each_sampled_token_is_trained_once_in_its_context(tmp_path, device):
    job = branching_job(tmp_path, **device).run().assert_on_policy()
    samples = job.lines("samples")
    asked = [turn for episode in baton.read_lines(tmp_path / "drawn.jsonl") for turn in episode]
    assert sorted(turn for line in samples for turn in trained_turns(line)) == sorted(asked)

    episodes = episodes_of(samples)
    assert {len(lines) for lines in episodes.values()} == {2, 3}
    for (step, row, _), lines in episodes.items():
        assert [line["branch"] for line in lines] == list(range(len(lines)))
        group = [episodes[step, row, number][0]["reward"] for number in range(4)]
        advantage = (lines[0]["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
        assert [line["advantage"] for line in lines] == pytest.approx(
            [advantage] * len(lines), abs=1e-5
        )
    first = [lines for (step, *_), lines in episodes.items() if step == 1]
    metrics = job.lines("metrics")[0]
    assert metrics["samples"] == 8 and metrics["reward_extras"] == {"agent/side": 2}
    assert metrics["branches"] == statistics.mean(map(len, first))
    assert metrics["turns"] == metrics["branches"] + 1
    assert metrics["reward"] == pytest.approx(
        statistics.mean(lines[0]["reward"] for lines in first)
    )


def test_ppo_with_lora_on_shards_ends_each_branch_with_the_reward(tmp_path):
    job = branching_job(
        tmp_path,
        task="ppo",
        model={"path": "model", "lora": {"rank": 2}},
        ranks_per_node=2,
        sharding={"stage": 3},
        algorithm={"whiten": False, "lambda": 1, "gamma": 1},
    )
    job.run("algorithm.advantage=return", "training.steps=1").assert_on_policy()
    for line in job.lines("samples"):  # the policy is still its reference, so there is no penalty
        assert line["advantage"] == pytest.approx(min(line["reward"], 10), abs=1e-5)
    job.run(f"output_dir={tmp_path / 'critic'}", "training.steps=1")
    (metrics,) = baton.read_lines(tmp_path / "critic" / "metrics.jsonl")
    assert metrics["logprob_gap"] == 0 and metrics["value_loss"] > 0


def test_smolagents_trains_with_only_its_address_and_key(tmp_path):
    # It sets tool_choice to "required", so each call is begun for the model.
    calls = [call("double", n=2), call("final_answer", answer="4")]
    write_model(tmp_path / "model", [one.removeprefix('<tool_call>\n{"name": "') for one in calls])
    write(
        tmp_path / "agent.py",
        '''
        from smolagents import OpenAIServerModel, ToolCallingAgent, tool

        @tool
        def double(n: int) -> int:
            """Doubles.

            Args:
                n: What.
            """
            return 2 * n

        def run(row, base_url, api_key, model):
            client = OpenAIServerModel(model, api_base=base_url, api_key=api_key)
            agent = ToolCallingAgent([double], client, max_steps=2, verbosity_level=-1)
            return (agent.run(row["prompt"][0]["content"]) == "4") / len(agent.memory.steps)
        ''',
    )
    job = Job(
        tmp_path,
        agent={"python": "agent.py:run"},
        data={"max_prompt_tokens": 8000},
        generation={"max_new_tokens": 1000},
        episodes={"concurrency": 1},
        training={"steps": 1, "batch_size": 1},
    )
    metrics = job.run().assert_on_policy().lines("metrics")[0]
    assert metrics["turns"] > 1 and metrics["tool_calls"] > 0 and metrics["reward"] > 0


COMMAND = """
    import json, os, sys, time, urllib.request

    row = json.load(sys.stdin)
    for _ in range(row.get("turns", 1)):
        request = urllib.request.Request(
            os.environ["OPENAI_BASE_URL"] + "/chat/completions",
            json.dumps({"model": "any", "messages": row["prompt"]}).encode(),
            {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
        )
        reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        row["prompt"] += [reply, {"role": "user", "content": "Again."}]
    print("chatter\\n" * 20000)
    if row.get("fault") == "hang":
        time.sleep(1000)
    if row.get("fault") == "exit":
        sys.exit("it has gone wrong")
    print(json.dumps({"reward": len(reply["content"])}), end="")
"""


def command_job(folder, changes, **config):
    write_model(folder / "model", WORDS)
    write(folder / "agent.py", COMMAND)
    rows = [{"prompt": [{"role": "user", "content": "Hi."}], **change} for change in changes]
    return Job(folder, rows=rows, agent={"command": [sys.executable, "-S", "agent.py"]}, **config)


def test_a_command_and_its_failures_in_generate(tmp_path):
    changes = [{"turns": 2}, {"fault": "exit"}, {"turns": 0}, {"turns": 9}]
    job = command_job(
        tmp_path, changes, task="generate", generation={"samples_per_prompt": 1}
    ).run()
    whole, cut = job.lines("samples")
    assert whole["rewards"] == {"agent": len(whole["messages"][-1]["content"])}
    assert (cut["row"], cut["finish"], cut["reward"], len(turns_of(cut))) == (3, "length", None, 4)
    causes = {e["row"]: e["cause"] for e in job.lines("events") if e["event"] == "failed_episode"}
    assert causes.keys() == {1, 2} and "it has gone wrong" in causes[1]
    assert job.lines("eval")[0]["failed_episodes"] == 2


def test_only_a_persistent_failure_ends_the_job(tmp_path):
    changes = [{}, *[{"fault": "exit"}] * 3, {}]
    job = command_job(
        tmp_path,
        changes,
        training={"steps": 5, "batch_size": 1},
        generation={"samples_per_prompt": 2},
        algorithm={"kl_coef": 0.1},
    )
    job.run(status=1)
    assert "every episode of 3 batches in a row has failed: row 3: " in job.stderr
    assert [line["failed_episodes"] for line in job.lines("metrics")] == [0, 2, 2]
    write(tmp_path / "agent.py", COMMAND.replace('"exit"', '"mended"'))
    job.run()
    assert [line["failed_episodes"] for line in job.lines("metrics")] == [0, 2, 2, 0, 0]


@pytest.mark.parametrize("agent", [{"python": "sleeper.py:run"}, {"command": ["sleep", "1000"]}])
def test_an_episode_runs_out_of_time(tmp_path, agent):
    write_model(tmp_path / "model", WORDS)
    write(tmp_path / "sleeper.py", "import time\ndef run(): time.sleep(1000)")
    job = Job(tmp_path, agent=agent, episodes={"timeout_seconds": 0.2}, training={"batch_size": 1})
    assert "longer than episodes.timeout_seconds" in job.run(status=1).stderr


def test_a_command_that_cannot_be_run_ends_the_job_with_no_samples(tmp_path):
    write_model(tmp_path / "model", WORDS)
    job = Job(tmp_path, task="generate", agent={"command": ["./absent"]}).run(status=1)
    assert "agent: cannot run ./absent" in job.stderr and not job.lines("samples")


GATED_GAME = '''
    import os, random, time

    class Game:
        def reset(self, n, **_):
            self.total = n

        def add(self, amount: int) -> int:
            """Adds.

            Args:
                amount: How much.
            """
            self.total += amount
            with open(os.environ["CALLS"], "a") as file:
                file.write(f"{self.total}\\n")
            while os.path.exists("closed"):
                time.sleep(0.02)
            time.sleep(random.random() / 20)
            return self.total

        def get_reward(self):
            return self.total
'''


class Game(Job):
    """Its tools wait for as long as the gate is closed."""

    def __init__(self, folder, device, name):
        config = {"environment": {"python": "game.py:Game"}, "checkpoint": {"every": 1}}
        super().__init__(folder, name, data={"eval": f"{name}.jsonl"}, **config, **device)
        self.gate, self.calls = folder / "closed", folder / f"{name}.calls"
        self.command = ["env", f"CALLS={self.calls}", *self.command]

    def status(self):
        command = [baton.BUILD / "tools" / "inspect", self.output, "--json"]
        return json.loads(subprocess.run(command, capture_output=True).stdout)

    def pid_of(self, name):
        return next((p["pid"] for p in self.status()["processes"] if p["name"] == name), None)

    def start_behind_gate(self):
        self.gate.touch()
        process = subprocess.Popen(self.command)
        baton.until(self.calls.exists)
        return process

    def outcome(self):
        samples = [{**line, "worker": None} for line in self.assert_on_policy().lines("samples")]
        return self.weights(), samples, self.lines("eval"), sorted(self.calls.read_text().split())


@pytest.fixture(scope="module", params=DEVICES)
def games(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("games")
    write_model(folder / "model", [call("add", amount=1), call("add", amount=10), "done! "])
    write(folder / "game.py", GATED_GAME)
    game = functools.partial(Game, folder, request.param)
    return game, game("calm").run().outcome()


def test_a_killed_gend_changes_nothing_and_repeats_no_call(games):
    game, calm = games
    job = game("killed")
    with job.start_behind_gate() as process:
        gend = job.pid_of("gend.0")
        os.kill(gend, signal.SIGSTOP)
        job.gate.unlink()
        time.sleep(0.5)  # so that it is likely to die with turns in hand
        os.kill(gend, signal.SIGKILL)
    assert process.returncode == 0 and job.outcome() == calm
    assert any(line["event"] == "death" for line in job.lines("events"))


def test_an_attachment_that_races_changes_nothing_and_repeats_no_call(games):
    game, calm = games
    job = game("raced")
    with job.start_behind_gate() as process:
        with subprocess.Popen([baton.BUILD / "gend" / "gend", "--attach", job.output]):
            baton.until(lambda: job.pid_of("gend.1"))
            gend = job.pid_of("gend.0")
            os.kill(gend, signal.SIGSTOP)
            job.gate.unlink()
            try:  # only the attachment can have finished the episodes
                baton.until(lambda: job.status()["phase"] == "release")
            finally:
                os.kill(gend, signal.SIGCONT)
    assert process.returncode == 0 and job.outcome() == calm


def test_a_resumed_job_with_few_episodes_at_once_is_the_same(games):
    game, calm = games
    job = game("resumed").run("training.steps=1").run("episodes.concurrency=5")
    assert job.outcome()[:2] == calm[:2]
    other = write(job.output.parent / "other.py", GATED_GAME)
    job.run(f"environment.python={other}:Game", "training.steps=3", status=2)
    assert "the job was started with environment.python" in job.stderr


FOREIGN = """
    class AgentLoopBase: ...
    class Loop(AgentLoopBase): ...
    def rollout(prompts, trainer): ...
    def wants(other): ...
    def untyped(a):
        "Has a docstring."
    def ping():
        "Pings."
    class NoReset: ...
    class NoReward:
        def reset(self, **row): ...
"""
PING = {"tools": [{"python": "mine.py:ping"}], "rewards": [{"builtin": "length"}]}


@pytest.mark.parametrize(
    "config, message",
    [
        ({"agent": {"python": "mine.py:Loop"}}, "an agent loop of verl's"),
        ({"agent": {"python": "mine.py:rollout"}}, "a rollout_func of TRL's"),
        ({"rollout_func": "mine.py:rollout"}, "did you mean agent?"),
        ({"agent": {"python": "mine.py:wants"}}, "only row, base_url, api_key, model"),
        (
            {"agent": {"python": "mine.py:ping", "command": ["true"]}},
            "exactly one of python and command",
        ),
        ({"agent": {}}, "exactly one of python and command"),
        (
            PING | {"tools": [], "generation": {"max_turns": 0}},
            "episodes is set, and the job has none",
        ),
        ({"environment": {"python": "mine.py:NoReset"}}, "has no method reset"),
        ({"environment": {"python": "mine.py:NoReward"}}, "no method get_reward"),
        (PING | {"tools": [{"python": "mine.py:untyped"}]}, "no type hint for a"),
        (PING | {"tools": PING["tools"] * 2}, "two tools are called ping"),
        (PING | {"tools": [{}]}, "tools.0: it must have exactly one of"),
        (PING | {"tools": ["mine.py:ping"]}, 'write {"python": ...}'),
        (PING | {"agent": {"command": ["true"]}}, "agent does not go with tools"),
        (PING | {"generation": {"max_staleness": 1}}, "max_staleness does not go with tools"),
        (PING | {"data": {"too_long": "truncate"}}, "does not go with tools"),
        (PING | {"tools": []}, "generation.max_turns is set, and nothing answers"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, config, message):
    write_model(tmp_path / "model", WORDS)
    write(tmp_path / "mine.py", FOREIGN)
    assert message in Job(tmp_path, **config).run(status=2).stderr
