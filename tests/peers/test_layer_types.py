"""Models with a sliding window in only some layers compute what transformers does."""

import json
import shutil

import pytest
import torch
from baton import SOURCE, read_lines, run
from models import make_tokenizer, write_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = dict(num_hidden_layers=3, sliding_window=7)
CASES = {
    "qwen2": dict(use_sliding_window=True, max_window_layers=1, layer_types=None),
    "qwen3": dict(use_sliding_window=True, layer_types=[SLIDING, FULL, SLIDING]),
    "mistral": dict(head_dim=8, layer_types=[FULL, SLIDING, FULL]),
}


@pytest.mark.parametrize("architecture", CASES)
def test_sampled_logprobs_are_those_of_transformers_and_of_the_trainer(tmp_path, architecture):
    folder = tmp_path / "model"
    write_model(folder, architecture, seed=1, **WINDOW)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | WINDOW | CASES[architecture]))
    output = run(
        tmp_path / "grpo",
        task="grpo",
        model=folder,
        data=dict(train=SOURCE / "tests/fixtures/jobs/prompts.jsonl", shuffle=False),
        rewards=[dict(builtin="length")],
        generation=dict(max_new_tokens=16, samples_per_prompt=2),
        training=dict(steps=1, batch_size=4),
        log=dict(samples="all"),
    )
    assert read_lines(output / "metrics.jsonl")[0]["logprob_gap"] == 0

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert set(model.config.layer_types) == {SLIDING, FULL}
    samples = read_lines(output / "samples.jsonl")
    assert len(samples) == 8
    for sample in samples:
        ids = torch.tensor(sample["prompt_ids"] + sample["completion_ids"])
        logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        expected = logprobs[len(sample["prompt_ids"]) - 1 :].tolist()
        assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_wrapped_mistral_has_its_window_in_every_layer(tmp_path):
    folder = shutil.copytree(SOURCE / "tests/fixtures/models/mistral3", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= dict(
        model_type="mistral", sliding_window=7, layer_types=[FULL, SLIDING], rope_parameters=None
    )
    (folder / "config.json").write_text(json.dumps(config))
    text, rows = "Four runners share one baton.", tmp_path / "rows.jsonl"
    rows.write_text(json.dumps(dict(text=text)))
    output = run(tmp_path / "score", task="score", model=folder, data=dict(train=rows))

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(make_tokenizer("mistral3").encode(text).ids)
    expected = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    (sample,) = read_lines(output / "samples.jsonl")
    assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
