"""Rows get the token ids that transformers gives them, on public data with real chat templates."""

import gzip
import json
import os
import subprocess
from importlib.resources import files
from itertools import islice
from pathlib import Path

import pytest
from baton import BUILD
from transformers import Qwen2Tokenizer

DATA = Path(os.environ.get("BATON_TEST_DATA", ""))
ROWS = 300

pytestmark = pytest.mark.skipif("BATON_TEST_DATA" not in os.environ, reason="no BATON_TEST_DATA")


@pytest.fixture
def tokenizer():
    return Qwen2Tokenizer.from_pretrained(DATA / "tok-qwen2")


def read_rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in islice(lines, ROWS)]


def baton_samples(folder, tokenizer, task, **data):
    tokenizer.save_pretrained(folder / "model")
    data |= {"limit": ROWS, "max_tokens": 9999}
    config = {"task": task, "output_dir": "out", "model": "./model", "data": data}
    (folder / "run.json").write_text(json.dumps(config, default=str))
    command = [BUILD / "tests" / "data" / "data_show", folder / "run.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["samples"] for line in result.stdout.splitlines()]


def test_raw_pairs_are_whole_transcripts_and_the_end_token(tmp_path, tokenizer):
    path = (DATA / "hh-rlhf" / "harmless-base-test.jsonl.gz").resolve()
    pairs = baton_samples(tmp_path, tokenizer, "dpo", train=path, chat=False)
    for row, pair in zip(read_rows(path), pairs, strict=True):
        for side, sample in zip(["chosen", "rejected"], pair, strict=True):
            assert sample["ids"] == tokenizer.encode(row[side]) + [tokenizer.eos_token_id]
            [(start, end)] = sample["trained"]
            assert tokenizer.decode(sample["ids"][:start]).endswith("\n\nAssistant:")
            assert end == len(sample["ids"])


# slime issue 330: Qwen3's template renders a turn differently once another follows it.
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_conversations_are_rendered_once(tmp_path, tokenizer, template):
    pytest.importorskip("trl")
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    turns = [
        [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}]
        for r in read_rows(DATA / "gsm8k" / "test.jsonl")
    ]
    chats = [first + second for first, second in zip(turns[::2], turns[1::2], strict=True)]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    rows = baton_samples(tmp_path, tokenizer, "sft", train="chats.json")
    for chat, [sample] in zip(chats, rows, strict=True):
        assert sample["ids"] == tokenizer.apply_chat_template(chat, return_dict=False)
        for (start, end), message in zip(sample["trained"], chat[1::2], strict=True):
            trained = tokenizer.decode(sample["ids"][start:end])
            said = trained.removeprefix("<think>\n\n</think>\n\n")
            assert said == message["content"] + "<|im_end|>"


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_a_rows_tools_reach_the_template(tmp_path, tokenizer, template):
    pytest.importorskip("trl")
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is it raining?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": "No."},
    ]
    rows = [{"messages": chat, "tools": form} for form in (tools, json.dumps(tools))]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    [listed], [spelt] = baton_samples(tmp_path, tokenizer, "sft", train="chats.json")
    assert listed == spelt
    assert listed["ids"] == tokenizer.apply_chat_template(chat, tools=tools, return_dict=False)
    first, second = (tokenizer.decode(listed["ids"][start:end]) for start, end in listed["trained"])
    assert first.startswith("<tool_call>") and first.endswith("</tool_call><|im_end|>")
    assert second.endswith("No.<|im_end|>")
