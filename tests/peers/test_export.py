"""transformers and peft load what Baton saves, without a warning, and compute what Baton does."""

import json
import logging
import warnings
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers
from baton import SOURCE, read_lines, run
from models import ARCHITECTURES, WRAPPERS
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

MODELS = SOURCE / "tests/fixtures/models"
DATA = SOURCE / "tests/fixtures/jobs"
TRAINING = dict(steps=3, batch_size=4, learning_rate=0.01)
LORA = dict(rank=8, alpha=16)

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def load(loader, *arguments):
    """Calls from_pretrained, which must have nothing to say, by a warning or in its log."""
    log = BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    transformers.logging.add_handler(log)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = loader.from_pretrained(*arguments)
    transformers.logging.remove_handler(log)
    assert [record.getMessage() for record in log.buffer] == []
    return loaded


def train(folder, task, model, **keys):
    data = dict(train=DATA / "pairs.jsonl")
    return run(folder / task, task=task, model=model, data=data, training=TRAINING, **keys)


def assert_same_greedy_tokens(folder, final):
    model, tokenizer = load(AutoModelForCausalLM, final), load(AutoTokenizer, final)
    output = run(
        folder / "generate",
        task="generate",
        model=final,
        data=dict(train=DATA / "prompts.jsonl", limit=4),
        generation=dict(temperature=0, max_new_tokens=12),
    )
    samples = read_lines(output / "samples.jsonl")
    assert len(samples) == 4
    for sample in samples:
        inputs = tokenizer(sample["prompt"], return_tensors="pt", return_token_type_ids=False)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0].tolist()
        assert ids == sample["prompt_ids"] + sample["completion_ids"]


def assert_same_rewards(folder, final):
    model, tokenizer = load(AutoModelForSequenceClassification, final), load(AutoTokenizer, final)
    data = dict(train=DATA / "answers.jsonl", max_tokens=192)  # within phi3's original context
    output = run(folder / "score", task="score", rewards=[dict(model=final)], data=data)
    for row, sample in zip(
        read_lines(data["train"]), read_lines(output / "samples.jsonl"), strict=True
    ):
        ids = tokenizer(row["prompt"] + row["completion"]).input_ids + [tokenizer.eos_token_id]
        reward = model(torch.tensor([ids])).logits.item()
        assert sample["reward"] == pytest.approx(reward, abs=1e-4)


@each_architecture
def test_a_saved_policy_gives_batons_greedy_tokens(tmp_path, architecture):
    AutoModelForCausalLM.from_pretrained(MODELS / architecture)  # for what it says once, of phi3
    assert_same_greedy_tokens(tmp_path, train(tmp_path, "sft", MODELS / architecture) / "final")


@each_architecture
def test_a_saved_reward_model_gives_batons_rewards(tmp_path, architecture):
    assert_same_rewards(tmp_path, train(tmp_path, "reward", MODELS / architecture) / "final")


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *WRAPPERS])
def test_a_job_warns_if_transformers_lacks_its_reward_models_class(tmp_path, architecture):
    output = train(tmp_path, "reward", MODELS / architecture)
    (name,) = json.loads((output / "final/config.json").read_text())["architectures"]
    warned = "no ForSequenceClassification" in (output / "events.jsonl").read_text()
    assert warned != hasattr(transformers, name)


def assert_adapter_gives_merged_logits(kind, start, output):
    ids = torch.arange(40, 80)[None]
    base = kind.from_pretrained(start, dtype=torch.float32)
    before = base(ids).logits
    adapted = load(PeftModel, base, output / "final-adapter")(input_ids=ids).logits
    merged = load(kind, output / "final")(ids).logits
    torch.testing.assert_close(adapted, merged, rtol=0, atol=1e-4)
    assert (merged - before).abs().max() > 0.01


@each_architecture
def test_a_saved_adapter_gives_the_merged_models_logits(tmp_path, architecture):
    output = train(tmp_path, "sft", dict(path=MODELS / architecture, lora=LORA))
    assert_adapter_gives_merged_logits(AutoModelForCausalLM, MODELS / architecture, output)


def test_a_reward_models_adapter_brings_its_head(tmp_path):
    start = MODELS / "llama-reward"
    output = train(tmp_path, "reward", dict(path=start, lora=LORA))
    assert_adapter_gives_merged_logits(AutoModelForSequenceClassification, start, output)


def test_a_post_norm_actor_and_its_critic_load_after_ppo_with_lora(tmp_path):
    sft = train(tmp_path, "sft", dict(path=MODELS / "opt-350m", lora=LORA)) / "final"
    reward = train(tmp_path, "reward", dict(path=MODELS / "opt", lora=LORA)) / "final"
    output = train(
        tmp_path,
        "ppo",
        dict(path=sft, lora=LORA),
        critic=dict(path=reward, lora=LORA),
        rewards=[dict(model=reward)],
        generation=dict(max_new_tokens=8),
        sharding=dict(stage=3),
        ranks_per_node=2,
    )
    assert_same_greedy_tokens(tmp_path, output / "final")
    assert_same_rewards(tmp_path, output / "final-critic")
