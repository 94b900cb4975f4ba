"""A config.json means to Baton what it means to transformers, or is refused by name."""

import dataclasses
import json

import pytest
import torch
from baton import SOURCE, read_lines, run
from models import ARCHITECTURES, END_ID, VOCABULARY, make_tokenizer, randomize
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

TEXT = "Four runners share one baton, and only one of them holds it at a time."
SIZES = dict(
    hidden_size=32,
    intermediate_size=40,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    num_hidden_layers=6,
    vocab_size=VOCABULARY,
    eos_token_id=END_ID,
    bos_token_id=None,
    pad_token_id=None,
)
YARN = dict(factor=4.0, original_max_position_embeddings=16)
FACTORS = dict(short_factor=[1, 1.2, 1.5, 2], long_factor=[1.1, 2, 4, 9])
PHI = dict(partial_rotary_factor=0.5, max_position_embeddings=256, rope_theta=100.0)
MIXED = dict(sliding_window=7, layer_types=["full_attention", "sliding_attention"] * 3)

# Published files were mostly written by transformers 4, and leave much to its defaults.
OLDER_SPELLINGS = {
    "gemma3_text": dict(
        sliding_window=7,
        sliding_window_pattern=3,
        rope_theta=900.0,
        rope_local_base_freq=30.0,
        rope_scaling=dict(rope_type="linear", factor=8.0),
    ),
    "gemma3_text-defaults": dict(sliding_window=7),
    "smollm3": dict(no_rope_layers=[1, 0, 1, 1, 0, 0], rope_theta=50.0, sliding_window=7),
    "smollm3-defaults": dict(use_sliding_window=True, sliding_window=7),
    "olmo2-defaults": {},
    "olmo3": dict(
        sliding_window=7,
        rope_theta=500000,
        rope_scaling=dict(YARN, rope_type="yarn", attention_factor=1.2, beta_fast=32, beta_slow=1),
    ),
    "olmo3-defaults": dict(sliding_window=7),
    "olmo3-both": dict(
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=30.0),
            full_attention=dict(YARN, rope_type="yarn", attention_factor=1.5),
        ),
        rope_theta=900.0,
        rope_scaling=dict(rope_type="yarn", factor=8.0),
    ),
    "phi3-defaults": {},
    "phi3-mixed": MIXED,
    "qwen3_moe-mixed": dict(MIXED, use_sliding_window=True, num_experts=8, moe_intermediate_size=8),
    "ministral3-mixed": dict(
        MIXED, rope_parameters=dict(YARN, type="yarn", rope_theta=1e3, llama_4_scaling_beta=0.1)
    ),
    "phi3-short": dict(
        PHI, original_max_position_embeddings=128, rope_scaling=dict(FACTORS, type="longrope")
    ),
    "phi3-long": dict(
        PHI, original_max_position_embeddings=16, rope_scaling=dict(FACTORS, type="su")
    ),
    "granite-defaults": {},
    "ministral3": dict(
        rope_parameters=dict(
            YARN, type="yarn", rope_theta=1e3, mscale=1, mscale_all_dim=1, llama_4_scaling_beta=0.1
        )
    ),
    "llama-linear": dict(rope_scaling=dict(type="linear", factor=2.5)),
    "qwen2-yarn": dict(max_position_embeddings=16, rope_scaling=dict(YARN, type="yarn")),
    "qwen3-yarn": dict(
        rope_theta=20.0, rope_scaling=dict(YARN, rope_type="yarn", truncate=False, beta_fast=2)
    ),
}


def score(folder, config):
    """Scores TEXT with the folder's weights and this config.json."""
    (folder / "config.json").write_text(json.dumps(config))
    make_tokenizer(config["model_type"]).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    (folder / "rows.jsonl").write_text(json.dumps(dict(text=TEXT)))
    return run(folder / "score", task="score", model=folder, data=dict(train=folder / "rows.jsonl"))


@pytest.mark.parametrize("case", OLDER_SPELLINGS)
@torch.no_grad()
def test_a_file_in_the_spelling_of_published_ones_gives_transformers_logprobs(tmp_path, case):
    config = dict(SIZES, model_type=case.partition("-")[0]) | OLDER_SPELLINGS[case]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).eval()
    randomize(model, torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path)
    ids = torch.tensor(make_tokenizer(config["model_type"]).encode(TEXT).ids)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    output = score(tmp_path, config)
    (sample,) = read_lines(output / "samples.jsonl")
    assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert ("long_factor" in (output / "events.jsonl").read_text()) == (case == "phi3-long")


@pytest.mark.parametrize(
    "model_type, keys, cause",
    [
        ("olmo3", dict(rope_theta=500), "rope_theta is 500"),
        ("olmo3", dict(rope_scaling=dict(YARN, type="yarn")), "rope_type is missing"),
        ("gemma3_text", dict(rope_scaling=dict(type="linear", factor=8.0)), "rope_type is missing"),
    ],
)
def test_a_spelling_that_transformers_5_drops_in_silence_is_refused(
    tmp_path, model_type, keys, cause
):
    config = dict(SIZES, model_type=model_type)
    rope = AutoConfig.for_model(**config | keys).rope_parameters
    assert (
        rope["sliding_attention"]
        == AutoConfig.for_model(**config).rope_parameters["sliding_attention"]
    )
    assert rope["full_attention"]["rope_type"] == "default"
    with pytest.raises(AssertionError, match=cause):
        score(tmp_path, config | keys)


# These change no log-prob of a model in evaluation mode, or only beside a key that is refused.
WITHOUT_EFFECT = {
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("output_router_logits", "router_aux_loss_coef"),
    *("dropout", "attention_dropout", "hidden_dropout", "layerdrop"),
    *("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    *("pretraining_tp", "slow_but_exact", "reorder_and_upcast_attn"),  # the order of sums
    *("summary_type", "summary_use_proj", "summary_activation"),  # of GPT-2's multiple choice
    *("summary_proj_to_labels", "summary_first_dropout"),
}


def is_refused(folder, config, key):
    folder.mkdir()
    with pytest.raises(AssertionError) as failure:  # if only because there are no weights
        score(folder, config | {key: "nonsense"})
    return f'{key} is "nonsense"' in str(failure.value)


def keys_of(config_class):
    return {field.name for field in dataclasses.fields(config_class)}


@pytest.mark.parametrize(
    "model_type", sorted({row["model_type"] for row in ARCHITECTURES.values()})
)
def test_no_key_of_transformers_goes_unread(tmp_path, model_type):
    """A key is read if nonsense in it is refused."""
    stored = json.loads((SOURCE / "tests/fixtures/models" / model_type / "config.json").read_text())
    stored.pop("no_rope_layers", None)  # it would hide no_rope_layer_interval
    keys = keys_of(CONFIG_MAPPING[model_type]) - keys_of(PreTrainedConfig) - WITHOUT_EFFECT
    assert {key for key in keys if not is_refused(tmp_path / key, stored, key)} == set()
