#!/usr/bin/env python3
"""Stores what a release's users have in hand, for the tests in this folder.

usage: tests/releases/record.py BUILD NAME

BUILD is a build of the release. It makes tests/fixtures/releases/NAME, which is never edited again:

  interface.txt   what interface.py prints
  inputs/         the models and rows of the jobs
  JOB.json        a job's configuration
  stopped/JOB/    its output_dir, when it was stopped part-way
  finished/JOB/   the logs and weights of the same job, never stopped
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

Json = Any

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parent / "fixtures"
# Baton records absolute paths, some under a checkpoint's digests. This one is the same everywhere.
WORK = Path("/tmp/baton-release")

# A checkpoint takes 12 bytes for each parameter, so the models are smaller than the other tests'.
SIZES: Json = {"hidden_size": 16, "num_attention_heads": 2}
GATED: Json = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1, "initializer_range": 0.2}
MODELS: Json = {
    "qwen2": GATED | {"tie_word_embeddings": True},
    "llama": GATED | {"tie_word_embeddings": True},
    "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.2},
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)

SHARED: Json = {
    "device": "cpu",
    "portable_kernels": True,
    "memory_gb": 1,
    "ranks_per_node": 2,
    "sharding": {"stage": 3},
    "generation": {"max_new_tokens": 6, "samples_per_prompt": 4},
    "checkpoint": {"every": 2, "keep": 1},
    "log": {"samples": "all"},
}
# A larger epsilon keeps Adam from making whole steps out of a gradient that is only rounding.
TRAINING: Json = {"steps": 5, "batch_size": 3, "learning_rate": 0.01, "eps": 1e-4}
PROMPTS: Json = {"train": "inputs/prompts.jsonl", "max_prompt_tokens": 128}
RULE: Json = {"builtin": "regex", "pattern": "^.{0,3}[a-m]"}
JOBS: Json = {
    "grpo": {
        "task": "grpo",
        "model": "inputs/qwen2",
        "data": PROMPTS | {"train": "inputs/chats.jsonl", "eval": "inputs/chats.jsonl"},
        "rewards": [RULE],
        "training": TRAINING | {"schedule": "cosine", "warmup_steps": 1},
        "eval": {"every": 2},
    },
    "lora": {
        "task": "grpo",
        "model": {"path": "inputs/opt", "lora": {"rank": 4}},
        "data": PROMPTS,
        "rewards": [RULE],
        "algorithm": {"kl_coef": 0.05},
        "training": TRAINING | {"ema": 0.9},
    },
    "ppo": {
        "task": "ppo",
        "model": "inputs/llama",
        "critic": {"path": "inputs/llama", "learning_rate": 0.01},
        "data": PROMPTS | {"pretrain": "inputs/texts.jsonl"},
        "rewards": [{"model": "inputs/llama-reward"}],
        "algorithm": {"kl_target": 0.5, "pretrain_coef": 0.1},
        "training": TRAINING | {"minibatches": 2},
    },
}
# Each is left with the checkpoint of step 2. The killed one has logged a step beyond it.
STOPS = {
    "grpo": ("step-3.begin", signal.SIGTERM),
    "lora": ("step-3.begin", signal.SIGINT),
    "ppo": ("step-4.begin", signal.SIGKILL),
}


def run(build: Path, config: str, output: str, statuses: tuple[int, ...] = (0,)) -> None:
    command = [f"{build}/coordinator/coordinator", "--config", config, f"--set=output_dir={output}"]
    ended = subprocess.run(command, env=os.environ | {"BATON_FAULTS": str(WORK / "faults")})
    if ended.returncode not in statuses:
        sys.exit(f"error: {output} ended with {ended.returncode}")


def write_json(path: str | Path, value: Json) -> None:
    Path(path).write_text(json.dumps(value, indent=2) + "\n")


def make_model(build: Path, name: str) -> None:
    shape = Path(shutil.copytree(FIXTURES / "models" / name, f"shapes/{name}"))
    config = json.loads((shape / "config.json").read_text())
    write_json(shape / "config.json", config | MODELS[name])
    model = {"path": str(shape), "init": "random"}
    if name == "qwen2":
        model["chat_template"] = CHAT_TEMPLATE
    write_json("export.json", {"task": "export", "device": "cpu", "dtype": "bf16", "model": model})
    run(build, "export.json", f"exported/{name}")
    shutil.move(f"exported/{name}/final", f"release/inputs/{name}")


def make_inputs(build: Path) -> None:
    inputs = Path("release/inputs")
    shutil.copytree(FIXTURES / "models/llama-reward", inputs / "llama-reward")
    for name in MODELS:
        make_model(build, name)
    for name in ["prompts.jsonl", "texts.jsonl"]:
        shutil.copy(FIXTURES / "jobs" / name, inputs)
    with (inputs / "chats.jsonl").open("w") as chats:
        for line in (inputs / "prompts.jsonl").read_text().splitlines():
            user = {"role": "user", "content": json.loads(line)["prompt"]}
            turns = [{"role": "system", "content": "Be brief. "}, user]
            print(json.dumps({"prompt": turns}), file=chats)


def record_job(build: Path, name: str) -> None:
    config = f"release/{name}.json"
    write_json(config, SHARED | JOBS[name])
    run(build, config, f"whole/{name}")
    for pattern in ["metrics.jsonl", "samples.jsonl", "eval.jsonl", "final*/*.safetensors"]:
        for path in Path("whole").glob(f"{name}/{pattern}"):
            stored = "release/finished" / path.relative_to("whole")
            stored.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, stored)

    point, number = STOPS[name]
    Path("faults", point).write_text(f"{number:d}")
    run(build, config, f"release/stopped/{name}", statuses=(128 + number, -number))
    # Resuming needs neither an earlier checkpoint that was kept as the best, nor these.
    stopped = Path("release/stopped", name)
    for folder in [*stopped.glob("checkpoints/step-[01]"), stopped / "logs"]:
        shutil.rmtree(folder)
    (stopped / "report.html").unlink(missing_ok=True)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    build, destination = Path(sys.argv[1]).resolve(), FIXTURES / "releases" / sys.argv[2]
    for folder in (destination, WORK):
        if folder.exists():
            sys.exit(f"error: {folder} exists already")
    WORK.mkdir()
    try:
        os.chdir(WORK)
        Path("faults").mkdir()
        make_inputs(build)
        for name in JOBS:
            record_job(build, name)
        facts = subprocess.check_output([HERE / "interface.py", build])
        Path("release/interface.txt").write_bytes(facts)
        shutil.copytree("release", destination)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
