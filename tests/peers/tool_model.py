"""A tiny model that calls tools, and jobs for it.

Each of its few likely tokens is a whole call, or a word. The rest of it is random, so what it
samples depends on its context, and every token has a log-prob of its own.
"""

import importlib.util
import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import baton
import numpy as np
from safetensors.numpy import save_file

FIXTURE = baton.SOURCE / "tests" / "fixtures" / "models" / "qwen2"
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SPECIAL = ["<|im_start|>", "<|im_end|>"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_model(folder, pieces, template="qwen2_5", end_weight=None):
    """It draws each of `pieces` about equally often, and ends its turn as often as not."""
    folder.mkdir()
    tokenizer = json.loads((FIXTURE / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    first = added[-1]["id"] + 1
    for text in [*SPECIAL, *pieces]:
        added.append(
            {**added[0], "id": added[-1]["id"] + 1, "content": text, "special": text in SPECIAL}
        )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = dict(
        tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>", pad_token="<|end|>"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copy(TEMPLATES / f"{template}.jinja", folder / "chat_template.jinja")

    size, width = added[-1]["id"] + 1, 32
    config = json.loads((FIXTURE / "config.json").read_text()) | dict(
        vocab_size=size,
        eos_token_id=first + 1,
        max_position_embeddings=16384,
        tie_word_embeddings=False,
        num_hidden_layers=1,
        layer_types=["full_attention"],
        num_attention_heads=1,
        num_key_value_heads=1,
        dtype="float32",
    )
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens.weight": (size, width), "lm_head.weight": (size, width)}
    layer = {f"self_attn.{name}_proj.weight": (width, width) for name in "qkvo"}
    layer |= {f"self_attn.{name}_proj.bias": (width,) for name in "qkv"}
    layer |= {f"mlp.{name}_proj.weight": (40, width) for name in ("gate", "up")}
    layer["mlp.down_proj.weight"] = (width, 40)
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    draws = np.random.default_rng(0)
    weights = {name: draws.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}.weight"] = np.ones(width)
    # The first feature is large for every token, so after the last norm it is a bias on the logits.
    weights["model.embed_tokens.weight"][:, 0] = 30
    bias = np.full(size, -20.0)
    bias[first + 2 :] = 0
    bias[first + 1] = np.log(end_weight or len(pieces))
    weights["lm_head.weight"][:, 0] = bias / np.sqrt(width)
    save_file(
        {name: value.astype(np.float32) for name, value in weights.items()},
        folder / "model.safetensors",
    )
    return folder


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


class Job:
    """GRPO for two steps on four rows, unless `config` says otherwise. Sections are merged."""

    def __init__(self, folder, name="job", rows=None, **config):
        rows = rows or [
            {"prompt": [{"role": "user", "content": f"Row {n}."}], "n": n} for n in range(4)
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.rows, self.output, self.path = rows, folder / name, folder / f"{name}.json"
        usual = dict(
            task="grpo",
            device="cpu",
            output_dir=name,
            model="model",
            data={"train": f"{name}.jsonl", "max_prompt_tokens": 1500, "shuffle": False},
            generation={"max_new_tokens": 400, "samples_per_prompt": 4, "max_turns": 4},
            training={"steps": 2, "batch_size": 4, "learning_rate": 1e-3},
            episodes={"interpreter": sys.executable},
            log={"samples": "all", "tensorboard": False},
        )
        for key, value in config.items():
            is_section = isinstance(value, dict) and isinstance(usual.get(key), dict)
            usual[key] = usual[key] | value if is_section else value
        self.path.write_text(json.dumps(usual, default=str))
        self.command = [baton.BUILD / "coordinator" / "coordinator", "--config", self.path]

    def run(self, *settings, status=0):
        arguments = [word for setting in settings for word in ("--set", setting)]
        result = subprocess.run([*self.command, *arguments], capture_output=True, timeout=300)
        self.stderr = result.stderr.decode(errors="replace")
        assert result.returncode == status, self.stderr
        return self

    def lines(self, kind):
        return baton.read_lines(self.output / f"{kind}.jsonl")

    def weights(self):
        return (self.output / "final" / "model.safetensors").read_bytes()

    def results(self):
        """What the tools have said, as (name, text)."""
        messages = [message for line in self.lines("samples") for message in line["messages"]]
        return {(one["name"], one["content"]) for one in messages if one["role"] == "tool"}

    def assert_on_policy(self):
        metrics = self.lines("metrics")
        assert [line["logprob_gap"] for line in metrics] == [0] * len(metrics)
        assert any(line["grad_norm"] > 0 for line in metrics)
        assert not any(line.get("failed_episodes") for line in metrics), self.stderr
        return self


def turns_of(line):
    """The ids of each of a line's trained turns."""
    turns, before = [], 0
    for token, trained in zip(line["completion_ids"], line["trained"], strict=True):
        if trained and not before:
            turns.append([])
        if trained:
            turns[-1].append(token)
        before = trained
    return turns
