"""Runs the examples, with tiny models and local data in place of those from the hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from baton import BUILD, SOURCE, read_lines
from tool_model import call, write_model

EXAMPLES = SOURCE / "examples"
MODELS = SOURCE / "tests" / "fixtures" / "models"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHAT_MODEL = {"model": MODELS / "llama", "model.chat_template": TEMPLATE}
SHORT = {"training.steps": 2, "generation.max_new_tokens": 16}
# The tiny models have few positions.
SHORT_PPO = SHORT | {"data.max_prompt_tokens": 128}


def run_example(name, output, settings, examples=EXAMPLES):
    command = [BUILD / "coordinator" / "coordinator", "--config", examples / name / "run.json"]
    for key, value in ({"output_dir": output, "device": "cpu"} | settings).items():
        command += ["--set", f"{key}={value}"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", timeout=120
    )
    assert result.returncode == 0, result.stderr


def assert_trained(output):
    assert any(line.get("grad_norm") for line in read_lines(output / "metrics.jsonl"))
    assert (output / "final" / "model.safetensors").exists()


def test_every_example_is_listed_and_tested():
    table = (EXAMPLES / "README.md").read_text()
    for name in (path.parent.name for path in EXAMPLES.glob("*/run.json")):
        assert f"[{name}]({name})" in table
        assert f"test_{name.replace('-', '_')}" in globals()


def copy_example(name, root):
    """For those that write their data beside themselves. Returns the copy of examples/."""
    made = shutil.ignore_patterns("data", "runs")
    return shutil.copytree(EXAMPLES / name, root / "examples" / name, ignore=made).parent


def test_demo(tmp_path):
    examples = copy_example("demo", tmp_path)
    data = tmp_path / "runs" / "demo" / "data"
    data.mkdir(parents=True)
    subprocess.run(["awk", "-v", f"folder={data}", "-f", examples / "demo/task.awk"], check=True)
    settings = {f"pipeline.{job}.training.steps": 2 for job in ("sft", "reward", "ppo")}
    run_example("demo", tmp_path / "out", settings, examples)
    assert_trained(tmp_path / "out" / "ppo")
    assert read_lines(tmp_path / "out" / "after" / "samples.jsonl")


def test_sentiment(tmp_path):
    examples = copy_example("sentiment", tmp_path)
    for shop, name in enumerate(("amazon_cells", "imdb", "yelp")):
        lines = [f"No {shop} {n} is so {('bad', 'good')[n % 2]}\t{n % 2}\n" for n in range(200)]
        (tmp_path / f"{name}_labelled.txt").write_text("".join(lines))
    subprocess.run([sys.executable, examples / "sentiment/prepare.py", tmp_path], check=True)
    settings = {"model": MODELS / "gpt2", "pipeline.ppo.training.steps": 5}
    run_example("sentiment", tmp_path / "out", settings, examples)
    assert_trained(tmp_path / "out" / "ppo")
    assert read_lines(tmp_path / "out" / "after" / "samples.jsonl")


def test_gsm8k(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "".join(
            json.dumps({"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"})
            + "\n"
            for n in range(8)
        )
    )
    output = tmp_path / "out"
    data = {"data.train": rows, "data.eval": rows, "training.batch_size": 8}
    # A tiny model is never right, so a second reward gives it something to learn.
    digits = {"rewards.1.builtin": "regex", "rewards.1.pattern": "[0-9]"}
    run_example("gsm8k", output, CHAT_MODEL | SHORT | data | digits)
    assert [line["rewards"]["number"] for line in read_lines(output / "metrics.jsonl")] == [0, 0]
    assert [line["step"] for line in read_lines(output / "eval.jsonl")] == [0, 2]
    assert_trained(output)


def test_dpo(tmp_path):
    run_example("dpo", tmp_path, CHAT_MODEL)
    assert_trained(tmp_path)
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["accuracy"] == 1


def test_chat_sft(tmp_path):
    run_example("chat-sft", tmp_path, CHAT_MODEL)
    assert_trained(tmp_path)


def test_python_reward(tmp_path):
    run_example("python-reward", tmp_path, CHAT_MODEL | SHORT)
    assert_trained(tmp_path)
    rows = read_lines(EXAMPLES / "python-reward" / "prompts.jsonl")
    for sample in read_lines(tmp_path / "samples.jsonl"):
        words = len(sample["completion"].split())
        assert sample["reward"] == -abs(words - rows[sample["row"]]["words"])


def test_distill(tmp_path):
    run_example("distill", tmp_path, CHAT_MODEL | SHORT | {"teacher": MODELS / "opt"})
    assert_trained(tmp_path)
    assert [line["teacher_kl"] > 0 for line in read_lines(tmp_path / "eval.jsonl")] == [True, True]


def test_calculator(tmp_path):
    examples = copy_example("calculator", tmp_path)
    pieces = [call("calculate", expression="6 * (8 - 1)"), call("calculate", expression="x"), "4!"]
    model = write_model(tmp_path / "model", pieces)
    settings = {
        "output_dir": tmp_path / "out",
        "device": "cpu",
        "pipeline.sft.model.path": model,
        "pipeline.sft.training.steps": 1,
        "pipeline.grpo.log.samples": "all",
        "pipeline.grpo.training": '{"steps": 1, "batch_size": 2}',
        "pipeline.grpo.data.eval": "null",
        "pipeline.grpo.data.max_prompt_tokens": 256,
    }
    command = [sys.executable, examples / "calculator" / "run"]
    command += [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    path = f"{BUILD / 'coordinator'}:{os.environ['PATH']}"
    subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
    samples = read_lines(tmp_path / "out" / "grpo" / "samples.jsonl")
    results = {m["content"] for line in samples for m in line["messages"] if m["role"] == "tool"}
    assert results == {"42", "{'error': 'use only numbers, brackets and + - * /'}"}


def test_guessing_game(tmp_path):
    model = write_model(tmp_path / "model", [call("guess", number=n) for n in (5, 7)])
    settings = {"model": model, "data.max_prompt_tokens": 1024, "data.limit": 1, "log.samples": 8}
    run_example("guessing-game", tmp_path / "out", settings | {"training.steps": 1})
    assert_trained(tmp_path / "out")
    for line in read_lines(tmp_path / "out" / "samples.jsonl"):
        assert (line["reward"] > 0) == ("Right!" in line["completion"])


def test_openai_agent(tmp_path):
    model = write_model(tmp_path / "model", ["56!", "57!"])
    settings = {
        "model": model,
        "data.limit": 1,
        "episodes.interpreter": sys.executable,
        "episodes.concurrency": 1,
    }
    run_example("openai-agent", tmp_path / "out", settings | {"training.steps": 1})
    assert_trained(tmp_path / "out")
    for line in read_lines(tmp_path / "out" / "samples.jsonl"):
        replies = [m["content"] for m in line["messages"] if m["role"] == "assistant"]
        assert line["reward"] == replies[-1].endswith("56!") / len(replies)


def test_math_verify(tmp_path):
    pytest.importorskip("math_verify")
    settings = {"rewards.0.interpreter": sys.executable, "data.max_prompt_tokens": 128}
    run_example("math-verify", tmp_path, CHAT_MODEL | SHORT | settings)
    assert [line["unrewarded"] for line in read_lines(tmp_path / "metrics.jsonl")] == [0, 0]


@pytest.fixture
def server_url():
    command = [sys.executable, EXAMPLES / "reward-server" / "server.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.terminate()


def test_reward_server(tmp_path, server_url):
    run_example("reward-server", tmp_path, CHAT_MODEL | SHORT | {"rewards.0.url": server_url})
    assert_trained(tmp_path)


def test_deepspeed_generate(tmp_path):
    settings = {"model": MODELS / "opt", "generation.max_total_tokens": 96, "ranks_per_node": 2}
    run_example("deepspeed-generate", tmp_path, settings)
    resolved = json.loads((tmp_path / "run.json").read_text())
    assert (resolved["dtype"], resolved["sharding"]["stage"]) == ("fp16", 3)
    assert [sample["row"] for sample in read_lines(tmp_path / "samples.jsonl")] == [0, 1]


def test_deepspeed_ppo(tmp_path):
    settings = SHORT_PPO | {"model": MODELS / "bloom", "ranks_per_node": 2}
    run_example("deepspeed-ppo", tmp_path, settings)
    assert_trained(tmp_path / "ppo")


def test_deepspeed_lora(tmp_path):
    models = {
        "pipeline.sft.model.path": MODELS / "opt-350m",
        "pipeline.reward.model": MODELS / "opt",
    }
    run_example("deepspeed-lora", tmp_path, SHORT_PPO | models)
    assert_trained(tmp_path / "ppo")
    assert (tmp_path / "ppo" / "final-adapter" / "adapter_config.json").exists()
