"""Mixtures of experts: both forms of their files, and PEFT's adapters of their parameters."""

import json
import shutil

import pytest
import torch
from baton import SOURCE, run
from models import END_ID, make_tokenizer, write_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_model_files import assert_samples_as, edit_json
from transformers import AutoModelForCausalLM

ARCHITECTURES = ["qwen3_moe", "qwen3_5_moe_text"]
UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
TEXT = "Each of 70 tokens, or so, goes to a few experts: quick brown foxes jump over LAZY DOGS!"


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def descend(folder, model):
    """Subtracts the gradient of the loss of TEXT, which AdamW does when eps is this large."""
    data = folder / "rows.jsonl"
    data.write_text(json.dumps(dict(text=TEXT)) + "\n")
    training = dict(steps=1, batch_size=1, learning_rate=1e9, eps=1e9, max_grad_norm=0)
    return run(folder / "sft", task="sft", model=model, data=dict(train=data), training=training)


def descend_in_pytorch(model):
    ids = torch.tensor([make_tokenizer("qwen3_moe").encode(TEXT).ids + [END_ID]])
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1).step()
    return model


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def tensor_names(folder):
    return {name for path in folder.glob("*.safetensors") for name in load_file(path)}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_either_form_trains_as_in_pytorch_and_is_exported_as_it_came(
    tmp_path, architecture, stacked
):
    start = tmp_path / "model"
    write_model(start, architecture, seed=1, ends_often=False, stacked=stacked)
    assert any(name.endswith(UP) for name in tensor_names(start)) == stacked

    final = descend(tmp_path, start) / "final"
    assert tensor_names(final) == tensor_names(start)
    assert_same_weights(load(final), descend_in_pytorch(load(start)))


def test_layers_are_dense_or_sparse_as_in_transformers(tmp_path):
    start = tmp_path / "model"
    layers = dict(num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    window = dict(use_sliding_window=True, sliding_window=9)
    write_model(start, "qwen3_moe", 2, ends_often=False, norm_topk_prob=False, **layers, **window)
    assert_same_weights(load(descend(tmp_path, start) / "final"), descend_in_pytorch(load(start)))


@pytest.mark.parametrize(
    "rank, modules, parameters",
    [(3, ["v_proj"], [UP, DOWN]), (8, [], [UP]), (11, ["q_proj"], [DOWN])],
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pefts_adapter_trains_as_in_pytorch(tmp_path, architecture, rank, modules, parameters):
    start = SOURCE / "tests/fixtures/models" / architecture
    torch.manual_seed(0)
    targets = dict(target_modules=modules, target_parameters=parameters)
    config = LoraConfig(r=rank, lora_alpha=2, init_lora_weights=False, **targets)
    expected = get_peft_model(load(start), config)
    expected.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    descend_in_pytorch(expected)

    output = descend(tmp_path, dict(path=start, adapter=tmp_path / "adapter"))
    assert tensor_names(output / "final-adapter") == tensor_names(tmp_path / "adapter")
    assert_same_weights(PeftModel.from_pretrained(load(start), output / "final-adapter"), expected)
    assert_same_weights(load(output / "final"), expected.merge_and_unload())


MOE = SOURCE / "tests/fixtures/models/qwen3_moe-unstacked"
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(folder, base, targets, **options):
    torch.manual_seed(0)
    config = LoraConfig(
        r=5, lora_alpha=2, init_lora_weights=False, target_modules=targets, **options
    )
    get_peft_model(load(base), config).save_pretrained(folder, save_embedding_layers=False)
    return dict(path=base, adapter=folder)


def write_adapter_of_each_expert(folder, base, targets):
    """As PEFT wrote it under transformers 4."""
    torch.manual_seed(0)
    LoraConfig(r=5, lora_alpha=2, target_modules=targets).save_pretrained(folder)
    tensors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if name.split(".")[-2] in targets:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(5, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 5)
    save_file(tensors, folder / "adapter_model.safetensors")
    return dict(path=base, adapter=folder)


@pytest.mark.parametrize("write", [write_adapter, write_adapter_of_each_expert])
@pytest.mark.parametrize("targets", [SEVEN, ["q_proj", "down_proj"]])
def test_an_adapter_with_the_usual_names_trains_as_in_pytorch(tmp_path, write, targets):
    model = write(tmp_path / "adapter", MOE, targets)
    start = PeftModel.from_pretrained(load(MOE), model["adapter"], is_trainable=True)
    expected = descend_in_pytorch(start).merge_and_unload()

    output = descend(tmp_path, model)
    assert_same_weights(load(output / "final"), expected)
    exported = PeftModel.from_pretrained(load(MOE), output / "final-adapter")
    assert_same_weights(exported.merge_and_unload(), expected)
    assert_samples_as(tmp_path / "samples", output / "checkpoints/step-1", expected)


@pytest.mark.parametrize(
    "architecture, targets, options, cause",
    [
        ("qwen3_moe", "all-linear", {}, "mlp.gate.lora_.*neither the router"),
        ("qwen3_5_moe_text", "all-linear", {}, "shared_expert_gate.lora_.*nor shared_expert_gate"),
        ("qwen3_moe", SEVEN, dict(use_rslora=True), "rank_pattern is"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_a_way_out(
    tmp_path, architecture, targets, options, cause
):
    model = write_adapter(tmp_path / "adapter", MOE.with_name(architecture), targets, **options)
    with pytest.raises(AssertionError, match=f"(?s){cause}.*merge the adapter with PEFT"):
        descend(tmp_path, model)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_balancing_loss_is_refused_only_where_it_would_be_added(tmp_path, architecture):
    start = shutil.copytree(MOE.with_name(architecture), tmp_path / "model")
    expected = load(start)
    edit_json(start / "config.json", output_router_logits=True)
    assert_samples_as(tmp_path / "samples", start, expected)
    with pytest.raises(AssertionError, match="output_router_logits is true"):
        descend(tmp_path, start)
    edit_json(start / "config.json", router_aux_loss_coef=0)
    descend(tmp_path, start)
