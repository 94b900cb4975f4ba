"""A model comes from the real hub into an empty cache, where transformers then finds it."""

import os
import subprocess
import sys

import huggingface_hub
import pytest
from baton import read_lines, run

MODEL = "distilbert/distilgpt2"
TEXT = "The capital of France is Paris."

# huggingface_hub reads its variables once, so this needs a process of its own.
LOAD = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, trained, text = sys.argv[1:]
for path in (name, trained):
    tokenizer = AutoTokenizer.from_pretrained(path)
    ids = torch.tensor([tokenizer.encode(text) + [tokenizer.eos_token_id]])
    print(AutoModelForCausalLM.from_pretrained(path)(ids, labels=ids).loss.item())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"))
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {error}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    return tmp_path / "home" / "hub"


def test_a_model_trains_from_an_empty_cache_and_then_loads_offline(tmp_path, cache):
    (tmp_path / "rows.txt").write_text(TEXT)
    output = run(
        tmp_path / "sft",
        task="sft",
        model=MODEL,
        data={"train": "rows.txt"},
        training={"steps": 3},
        checkpoint={"every": 0},
    )
    command = [sys.executable, "-c", LOAD, MODEL, output / "final", TEXT]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    before, after = map(float, printed.split())
    assert read_lines(output / "metrics.jsonl")[0]["loss"] == pytest.approx(before, rel=1e-4)
    assert after < before - 0.5

    scan = huggingface_hub.scan_cache_dir(cache)
    assert [repository.repo_id for repository in scan.repos] == [MODEL] and not scan.warnings
