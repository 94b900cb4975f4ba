"""Tools and environments, against TRL's own loop, transformers' schemas and the MCP SDK."""

import enum
import importlib.util
import json
import os
import subprocess
import sys
from typing import Any, Literal, Optional

import baton
import pytest
from tool_model import Job, call, turns_of, write, write_model

sys.path += [str(baton.SOURCE / "coordinator" / name) for name in ("rewards", "agents")]
LENGTH = [{"builtin": "length"}]


class Colour(enum.Enum):
    RED = "red"
    BLUE = 2


def of_every_hint(
    a: int,
    b: Optional[list[str]],  # noqa: UP045
    c: int | str | None,
    d: tuple[int, bool],
    e: dict[str, float],
    f: Literal["x", "y"],
    g: Colour,
    h: list[int] | str,
    i: Any = None,
    j: dict = None,
    k: "str" = "",
) -> tuple[float, str]:
    """Does a thing.

    On two paragraphs.

    Args:
        a (int): One line.
        b: Two
            lines, with a colon
            inside: here.

        c:
            On the next line.
        d: é
        e: e
        f: f
        g: g
        h: h
        i: i
        j: j
        k: Chosen (choices: ["tea ", "coffee"])

    Returns:
        A number,
        and a word.

    Raises:
        ValueError: never.
    """


def bare():
    """Takes nothing."""


def test_schemas_are_those_of_transformers():
    from tool_schema import function_schema
    from transformers.utils import get_json_schema

    for function in (of_every_hint, bare):
        assert json.dumps(function_schema(function)) == json.dumps(get_json_schema(function))


TRL_CODE = '''
    import asyncio

    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: The other.
        """
        print("a tool may print")
        return a + b

    def fail():
        """Raises."""
        raise KeyError("no such 'thing'")

    async def shout(text: str) -> dict:
        """Shouts.

        Args:
            text: What.
        """
        await asyncio.sleep(0)
        return {"said": text.upper()}

    class Counter:
        def reset(self, n, **row):
            self.count = n
            return f" It starts at {n}." if n % 2 else None

        def bump(self) -> int:
            """Counts."""
            self.count += 1
            return self.count

        def get_reward(self):
            return self.count

    def seen(prompts, completions, completion_ids, environments, **row):
        """Depends on all that it is given, the rest of the group too."""
        top = max(environment.count for environment in environments)
        return [
            1000 * (top - own.count) + sum(ids) % 100 + len(prompt[-1]["content"]) / 2
            + sum(len(one.get("tool_calls", ())) / 8 + len(one["content"]) for one in said)
            for prompt, said, ids, own in zip(prompts, completions, completion_ids, environments)
        ]
'''
SYNC_CALLS = [call("add", a=2, b=3), call("add", a=2), call("fail"), call("absent"), call("bump")]


def replay_in_trl(job, model, lines, **arguments):
    """Gives TRL's own rollout the turns that Baton has sampled, and returns what it makes."""
    import datasets
    import trl

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    settings = trl.GRPOConfig(
        output_dir=job.output / "trl",
        use_cpu=True,
        bf16=False,
        report_to="none",
        num_generations=len(lines),
        per_device_train_batch_size=len(lines),
        max_completion_length=300,
        max_tool_calling_iterations=3,
    )
    rows = datasets.Dataset.from_list(job.rows)
    trainer = trl.GRPOTrainer(str(model), args=settings, train_dataset=rows, **arguments)
    first_turns = [turns_of(line)[0] for line in lines]
    later_turns = {}
    for line in lines:
        ids, trained = line["completion_ids"], line["trained"]
        starts = [i for i in range(1, len(ids)) if trained[i] and not trained[i - 1]]
        for start, turn in zip(starts, turns_of(line)[1:], strict=True):
            later_turns.setdefault(tuple(line["prompt_ids"] + ids[:start]), []).append(turn)

    def generate(prompts, *_, **__):
        turns = [
            first_turns.pop(0) if first_turns else later_turns[tuple(ids)].pop(0) for ids in prompts
        ]
        return turns, None, None

    class Rewarded(Exception):
        pass

    def stop_at_rewards(*given, calculate=trainer._calculate_rewards):
        raise Rewarded(calculate(*given))

    def keep(*given, original=trainer._generate):
        keep.result = original(*given)
        return keep.result

    trainer._generate_single_turn, trainer._generate = generate, keep
    trainer._calculate_rewards = stop_at_rewards
    with pytest.raises(Rewarded) as rewarded:
        trainer._generate_and_score_completions([job.rows[line["row"]] for line in lines])
    assert not any(later_turns.values())
    return keep.result, rewarded.value.args[0].tolist()


@pytest.mark.parametrize(
    "template, calls", [("qwen2_5", SYNC_CALLS), ("qwen3", [call("shout", text="é")])]
)
def test_ids_mask_and_rewards_are_those_of_trl(tmp_path, monkeypatch, template, calls):
    model = write_model(tmp_path / "model", calls, template, end_weight=0.6 * len(calls))
    write(tmp_path / f"code_{template}.py", TRL_CODE)
    job = Job(
        tmp_path,
        tools=[{"python": f"code_{template}.py:{name}"} for name in ("add", "fail", "shout")],
        environment={"python": f"code_{template}.py:Counter"},
        rewards=[{"python": f"code_{template}.py:seen", "interpreter": sys.executable}],
        data={"limit": 2},
        generation={"max_new_tokens": 300, "samples_per_prompt": 16},
        training={"steps": 1},
    )
    samples = job.run().assert_on_policy().lines("samples")
    assert len({len(turns_of(line)) for line in samples}) >= 3
    assert any(line["messages"][-1].get("tool_calls") for line in samples)  # it has met a limit

    monkeypatch.syspath_prepend(tmp_path)
    code = importlib.import_module(f"code_{template}")
    for row in range(2):
        lines = [line for line in samples if line["row"] == row]
        (prompt_ids, completion_ids, mask, *_), rewards = replay_in_trl(
            job,
            model,
            lines,
            tools=[code.add, code.fail, code.shout],
            environment_factory=code.Counter,
            reward_funcs=[code.seen],
        )
        assert [line["prompt_ids"] for line in lines] == prompt_ids
        assert [line["completion_ids"] for line in lines] == completion_ids
        assert [line["trained"] for line in lines] == mask
        assert [[line["rewards"]["seen"], line["rewards"]["agent"]] for line in lines] == rewards
        for line in lines:
            assert [value is not None for value in line["logprobs"]] == line["trained"]


def test_a_prompt_that_ends_within_a_turn_is_continued(tmp_path):
    write_model(tmp_path / "model", [call("add", a=2, b=3)])
    write(tmp_path / "mine.py", TRL_CODE)
    rows = [
        {"prompt": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "So"}]}
    ]
    job = Job(tmp_path, rows=rows, tools=[{"python": "mine.py:add"}], rewards=LENGTH).run()
    assert job.assert_on_policy().results() == {("add", "5")}
    assert all(line["prompt"].endswith("assistant\nSo") for line in job.lines("samples"))
    assert [line["branches"] for line in job.lines("metrics")] == [1, 1]


FAULTY_TOOLS = '''
    import os, signal, sys, time

    def hang():
        """Sleeps."""
        time.sleep(1000)

    def flood():
        """Says too much."""
        return "x" * 100_000_000

    def leave():
        """Exits."""
        sys.exit("gone")

    def odd():
        """Gives what is not quite text, from the main thread."""
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return "a\\0b\\ud800"

    def die():
        """Crashes."""
        os.kill(os.getpid(), signal.SIGKILL)

    def spin():
        """Holds the interpreter."""
        return 9**9**9
'''


def faulty_job(folder, pieces, **timeouts):
    write_model(folder / "model", pieces)
    write(folder / "faulty.py", FAULTY_TOOLS)
    tools = [{"python": f"faulty.py:{name}", "timeout_seconds": s} for name, s in timeouts.items()]
    return Job(
        folder, tools=tools, rewards=LENGTH, training={"steps": 1}, generation={"max_turns": 2}
    )


def test_schemas_that_leave_the_reply_too_little_room_are_named(tmp_path):
    job = faulty_job(tmp_path, [call("leave")], leave=100)
    assert "raise data.max_prompt_tokens" not in job.run().stderr
    limits = "data.max_prompt_tokens=300", "generation.max_new_tokens=1000"
    job.run(*limits, f"output_dir={tmp_path / 'short'}")
    assert job.stderr.count("raise data.max_prompt_tokens") == 1


@pytest.mark.parametrize(
    "methods, cause",
    [
        ("def reset(self): pass", "reset got an unexpected keyword argument"),
        (
            "async def reset(self, states): return states\n"
            "    async def step(self, states): return {'reward': 1}",
            "step returned no 'rewards', but the keys ['reward']",
        ),
    ],
)
def test_an_environment_of_the_wrong_form_is_named(tmp_path, methods, cause):
    write_model(tmp_path / "model", ["Hello."])
    (tmp_path / "room.py").write_text(f"class Room:\n    {methods}\n")
    job = Job(tmp_path, environment={"python": "room.py:Room"}, rewards=LENGTH)
    assert cause in job.run(status=1).stderr


def test_a_faulty_tool_or_call_is_told_to_the_model(tmp_path):
    malformed = '<tool_call>\n{"name": "hang", "arguments": \n</tool_call>'
    pieces = [call("hang"), call("flood"), call("leave"), malformed]
    job = faulty_job(tmp_path, pieces, hang=0.2, flood=100, leave=100)
    job.run("generation.samples_per_prompt=8").assert_on_policy()
    results = dict(job.results())
    assert results.pop("unknown").startswith("{'error': ") and results == {
        "hang": "{'error': 'no result within 0.2 seconds'}",
        "flood": "{'error': 'the result has 100,000,000 characters, and the limit is 1,000,000'}",
        "leave": "{'error': 'gone'}",
    }
    assert job.lines("metrics")[0]["tool_errors"] > 0


@pytest.mark.parametrize("name, cause", [("die", "killed by signal 9"), ("spin", "status 1")])
def test_a_tool_that_dies_costs_only_its_own_episodes(tmp_path, name, cause):
    job = faulty_job(
        tmp_path, [call(name), call("odd")], odd=100, **{name: 100 if name == "die" else 0.1}
    )
    job.run("training.batch_size=4" if name == "die" else "training.batch_size=1")
    failed = [line for line in job.lines("events") if line["event"] == "failed_episode"]
    kept = job.lines("samples")
    assert failed and all(cause in line["cause"] for line in failed)
    assert job.lines("metrics")[0]["failed_episodes"] == len(failed)
    assert len(failed) + len(kept) == (16 if name == "die" else 4)
    assert job.results() <= {("odd", "a?b?")}
    if name == "spin":
        assert "in spin" in job.stderr
        return
    # The same samples with a tool that lives: those that called it in their first turn have failed.
    write(tmp_path / "faulty.py", FAULTY_TOOLS.replace("os.kill", "print"))
    job.run(f"output_dir={tmp_path / 'calm'}")
    calm = baton.read_lines(tmp_path / "calm" / "samples.jsonl")
    callers = {
        (s["row"], s["sample"]) for s in calm if any(m.get("name") == "die" for m in s["messages"])
    }
    assert {(line["row"], line["sample"]) for line in failed} == callers


MCP_SERVER = '''
    import os, sys
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("test")

    @server.tool()
    def add(a: int, b: int) -> int:
        """Adds."""
        if os.path.exists("die-once"):
            os.remove("die-once")
            os._exit(1)
        return a + b

    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
'''


def test_an_mcp_server_on_standard_streams_is_started_again_after_its_death(tmp_path):
    write_model(tmp_path / "model", [call("add", a=2, b=3), call("add", a="x")])
    write(tmp_path / "server.py", MCP_SERVER)
    (tmp_path / "die-once").touch()
    tools, room = [{"mcp": [sys.executable, "server.py"]}], {"max_new_tokens": 8000, "max_turns": 2}
    job = Job(tmp_path, tools=tools, rewards=LENGTH, generation=room)
    texts = {text for _, text in job.run().assert_on_policy().results()}
    assert "5" in texts and any("Connection closed" in text for text in texts)
    assert any("validation error" in text for text in texts)
    assert '"description": "Adds."' in job.lines("samples")[0]["prompt"]
    late = [m for line in job.lines("samples") if line["step"] == 2 for m in line["messages"]]
    assert not any("Connection closed" in message["content"] for message in late)


def test_an_mcp_server_over_http(tmp_path):
    import socket

    write_model(tmp_path / "model", [call("add", a=2, b=3)])
    port = baton.free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, write(tmp_path / "server.py", MCP_SERVER), str(port)]
    with subprocess.Popen(command) as server:
        try:
            baton.until(is_listening)
            job = Job(tmp_path, tools=[{"mcp": f"http://127.0.0.1:{port}/mcp"}], rewards=LENGTH)
            assert job.run("training.steps=1").assert_on_policy().results() == {("add", "5")}
        finally:
            server.kill()


@pytest.mark.parametrize("as_text", [False, True])
def test_verl_tools(tmp_path, as_text):
    if not importlib.util.find_spec("verl"):
        pytest.skip("needs verl")
    write_model(tmp_path / "model", [call("check", answer=1)])
    write(
        tmp_path / "my_tools.py",
        """
        from verl.tools.base_tool import BaseTool
        from verl.tools.schemas import ToolResponse

        class Check(BaseTool):
            truths = {}

            async def create(self, instance_id=None, **kwargs):
                instance_id, response = await super().create(instance_id)
                self.truths[instance_id] = kwargs["create_kwargs"]["truth"]
                return instance_id, response

            async def execute(self, instance_id, parameters, **kwargs):
                right = parameters["answer"] == self.truths[instance_id]
                text = f"{self.config['word']} {right} {len(self.truths)}"
                return ToolResponse(text=text), right, {}

            async def release(self, instance_id, **kwargs):
                del self.truths[instance_id]
        """,
    )
    write(
        tmp_path / "tool_config.yaml",
        """
        tools:
          - class_name: my_tools.Check
            config: {type: native, word: checked}
            tool_schema:
              type: function
              function:
                name: check
                description: Checks.
                parameters: {type: object, properties: {answer: {type: integer}}}
        """,
    )
    write(
        tmp_path / "reward.py",
        """
        def score(solution_str, extra_info):
            return 100 * extra_info["num_turns"] + sum(extra_info.get("tool_rewards", ()))
        """,
    )
    rows = [
        {
            "prompt": [{"role": "user", "content": "Guess."}],
            "agent_name": "tool_agent",
            "extra_info": {"tools_kwargs": {"check": {"create_kwargs": {"truth": truth}}}},
        }
        for truth in range(2)
    ]
    tools, rewards = [{"verl": "tool_config.yaml"}], [{"python": "reward.py:score"}]
    if as_text:
        rows = [row | {"extra_info": json.dumps(row["extra_info"])} for row in rows]
        rewards = [{"builtin": "length"}]
    job = Job(tmp_path, rows=rows, tools=tools, rewards=rewards, episodes={"concurrency": 1})
    job.run("generation.max_new_tokens=4000").assert_on_policy()  # room for every result
    assert job.results() == {("check", "checked True 1"), ("check", "checked False 1")}
    assert "no tools" not in job.stderr
    if as_text:
        return
    for line in job.lines("samples"):
        right = sum("True" in message["content"] for message in line["messages"])
        assert line["reward"] == 200 * len(turns_of(line)) + right


OPENRLHF_AGENT = """
    import importlib.util

    Base = object
    if importlib.util.find_spec("openrlhf"):
        from openrlhf.utils.agent import AgentInstanceBase as Base

    class Number(float):
        item = float.__float__

    class AgentInstance(Base):
        def __init__(self):
            self.steps = 0

        async def reset(self, states, **kwargs):
            return {"observation": states["observation"] + "Go: "}

        async def step(self, states, **kwargs):
            self.steps += 1
            sizes = len(states["observation_text"]), len(states["action_text"])
            turn = f"\\n<|im_start|>user\\n{sizes}<|im_end|>\\n"
            return {
                "rewards": Number(sizes[1] + states["label"]),
                "environment_feedback": turn + "<|im_start|>assistant\\n",
                "done": self.steps == 3,
                "sampling_params": states["sampling_params"],
                "extra_logs": {"steps": self.steps},
            }
"""


def test_an_openrlhf_environment(tmp_path):
    """Where OpenRLHF is installed, its own executor is given the same turns."""
    model = write_model(tmp_path / "model", ["yes!", "maybe!"])
    path = write(tmp_path / "game.py", OPENRLHF_AGENT)
    rows = [{"prompt": f"Row {n}.", "answer": n} for n in range(4)]
    job = Job(
        tmp_path, rows=rows, environment={"python": "game.py:AgentInstance"}, data={"chat": True}
    )
    samples = job.run().assert_on_policy().lines("samples")
    assert job.lines("metrics")[0]["reward_extras"]["agent/steps"] == 3
    for line in samples:
        seen, total = len(line["prompt"]), 0
        texts = [span["text"] for span in line["spans"]]
        assert line["prompt"].endswith("assistant\nGo: ") and len(texts) == 5
        for action, feedback in zip(texts[::2], [*texts[1::2], ""], strict=True):
            size = len(action.removesuffix("<|im_end|>"))
            assert not feedback or f"user\n({seen}, {size})<" in feedback
            seen, total = seen + size + len(feedback), total + size + line["answer"]
        assert line["rewards"] == {"agent": total}
    if importlib.util.find_spec("openrlhf"):
        for line in samples:
            replay_in_openrlhf(path, model, line)


def replay_in_openrlhf(path, model, line):
    import asyncio
    import runpy
    from types import SimpleNamespace

    from openrlhf.utils.agent import MultiTurnAgentExecutor
    from transformers import AutoTokenizer

    tokenizer, turns = AutoTokenizer.from_pretrained(model), turns_of(line)

    async def generate(*_, **__):
        ids = turns.pop(0)
        turn = SimpleNamespace(token_ids=ids, text=tokenizer.decode(ids[:-1]), finish_reason="stop")
        return SimpleNamespace(outputs=[turn])

    executor = MultiTurnAgentExecutor(runpy.run_path(path)["AgentInstance"])
    prompt, settings = line["prompt"].removesuffix("Go: "), SimpleNamespace(logprobs=None)
    engine = SimpleNamespace(generate=generate)
    result = asyncio.run(
        executor.execute(prompt, line["answer"], settings, 4096, tokenizer, engine)
    )
    end = result["action_ranges"][-1][1]
    assert result["observation_tokens"][:end] == line["prompt_ids"] + line["completion_ids"]
    assert result["reward"] == line["reward"]
