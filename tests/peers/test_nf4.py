"""4-bit bases, against bitsandbytes, transformers and PEFT."""

import json
import subprocess

import pytest
import torch
from baton import BUILD, read_lines, run
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from models import END_ID, make_tokenizer, policy_class, write_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig, Conv1D

TEXT = "Four bits for each weight, and one scale for 64: quick brown foxes jump over LAZY DOGS!"
ROTARY = dict(hidden_size=64, intermediate_size=320)
QWEN3_5 = dict(ROTARY, head_dim=32)
SIZES = {
    "qwen2": ROTARY,
    "gpt2": dict(n_embd=64, n_head=4),  # its matrices are stored transposed
    "bloom": dict(hidden_size=64, n_head=4),  # and this one's by heads
    "qwen3_5_text": dict(QWEN3_5, rope_parameters=dict(rope_type="default")),
    "qwen3_moe": dict(ROTARY, moe_intermediate_size=64),
    "gemma3": ROTARY,
}


@pytest.fixture
def base(tmp_path, architecture):
    write_model(tmp_path / "base", architecture, 3, ends_often=False, **SIZES[architecture])
    return tmp_path / "base"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(dict(text=TEXT)) + "\n")
    return dict(train=tmp_path / "rows.jsonl")


def load(folder, **options):
    return policy_class(folder).from_pretrained(folder, dtype=torch.float32, **options)


def through_nf4(matrix):
    return dequantize_4bit(*quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4"))


@torch.no_grad()
def load_rounded(folder):
    """The model, with what bitsandbytes makes of each matrix of its language model's layers."""
    model = load(folder)
    for name, module in model.named_modules():
        if "lm_head" in name or "vision" in name:
            continue
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(through_nf4(module.weight))
        elif isinstance(module, Conv1D):
            module.weight.copy_(through_nf4(module.weight.T).T)
        elif name.endswith(".experts"):
            for stack in module.parameters():
                stack.copy_(through_nf4(stack))
    return model


def save_quantized(base, folder, **options):
    """Saves the model as bitsandbytes stores it. Returns it with the values that this holds."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    quantized, model = load(base, quantization_config=config, device_map="cpu"), load(base)
    quantized.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((base / name).read_bytes())
    for name, module in quantized.named_modules():
        if isinstance(module, Linear4bit):
            values = dequantize_4bit(module.weight.data, module.weight.quant_state)
            target = model.get_submodule(name)
            target.weight.data = (values.T if isinstance(target, Conv1D) else values).contiguous()
    return model


def ids_of(architecture):
    return torch.tensor([make_tokenizer(architecture).encode(TEXT).ids])


def assert_scores_as(expected, architecture, output_dir):
    ids = ids_of(architecture)
    logprobs = expected(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    (sample,) = read_lines(output_dir / "samples.jsonl")
    torch.testing.assert_close(torch.tensor(sample["logprobs"]), logprobs, rtol=0, atol=1e-4)


def warnings_of(output_dir):
    return [
        e["message"] for e in read_lines(output_dir / "events.jsonl") if e["event"] == "warning"
    ]


@pytest.mark.parametrize("architecture", SIZES)
def test_a_model_is_quantized_as_by_bitsandbytes(tmp_path, base, data, architecture):
    out = run(tmp_path / "out", task="score", model=dict(path=base, quantize="nf4"), data=data)
    assert_scores_as(load_rounded(base), architecture, out)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "bloom", "gemma3"])
def test_a_quantized_checkpoint_keeps_its_values(tmp_path, base, data, architecture, double):
    weights = load_file(base / "model.safetensors")
    for name, matrix in weights.items():  # double quantisation can give these a negative scale
        if "mlp" in name and matrix.dim() == 2:
            matrix[:4] *= 1e-5
    save_file(weights, base / "model.safetensors", dict(format="pt"))
    expected = save_quantized(base, tmp_path / "nf4", bnb_4bit_use_double_quant=double)

    out = run(tmp_path / "out", task="score", model=tmp_path / "nf4", data=data)
    assert_scores_as(expected, architecture, out)
    assert not any("NF4" in warning for warning in warnings_of(out))
    exported = run(tmp_path / "export", task="export", model=tmp_path / "nf4") / "final"
    torch.testing.assert_close(load(exported).state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["qwen2"])
def test_matrices_left_in_16_bits_are_named_or_kept(tmp_path, base, data, architecture):
    skipped = ["lm_head", "model.layers.1.mlp.down_proj"]
    expected = save_quantized(base, tmp_path / "nf4", llm_int8_skip_modules=skipped)
    out = run(tmp_path / "out", task="score", model=tmp_path / "nf4", data=data)
    assert any(skipped[1] in warning for warning in warnings_of(out))
    model = dict(path=tmp_path / "nf4", quantize="none")
    assert_scores_as(
        expected, architecture, run(tmp_path / "kept", task="score", model=model, data=data)
    )


@pytest.mark.parametrize("architecture", ["qwen2"])
def test_an_evaluation_holds_the_jobs_base_in_nf4(tmp_path, base, data, architecture):
    out = run(
        tmp_path / "out",
        task="sft",
        model=dict(path=base, quantize="nf4", lora=dict(rank=4)),
        data=data | dict(eval=data["train"]),
        training=dict(steps=1, batch_size=1, learning_rate=0.01),
        checkpoint=dict(every=0),
    )
    command = [BUILD / "coordinator" / "coordinator", "--config", out / "run.json", "--evaluate"]
    lines = [json.loads(subprocess.check_output(command + model)) for model in ([base], [])]
    assert [line["loss"] for line in lines] == [
        line["loss"] for line in read_lines(out / "eval.jsonl")
    ]


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5_text"])
def test_qlora_trains_as_in_peft_and_exports_what_it_trained(tmp_path, base, data, architecture):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, target_modules="all-linear")
    expected = get_peft_model(load_rounded(base), config)
    expected.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ids = torch.cat([ids_of(architecture), torch.tensor([[END_ID]])], 1)
    expected(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD([each for each in expected.parameters() if each.requires_grad], lr=1).step()

    descent = dict(steps=1, batch_size=1, learning_rate=1e9, eps=1e9, max_grad_norm=0)
    model = dict(path=base, adapter=tmp_path / "adapter", quantize="nf4")
    out = run(tmp_path / "out", task="sft", model=model, data=data, training=descent)

    def assert_same(actual, right):
        torch.testing.assert_close(actual.state_dict(), right.state_dict(), rtol=0, atol=1e-4)

    trained = PeftModel.from_pretrained(load_rounded(base), out / "final-adapter")
    assert_same(trained, expected)
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = load(base, quantization_config=in_4_bits, device_map="cpu")
    adapted = PeftModel.from_pretrained(quantized, out / "final-adapter")
    logits = adapted.train()(ids).logits  # for inference on a CPU, bitsandbytes rounds to bf16
    torch.testing.assert_close(logits, trained(ids).logits, rtol=0, atol=1e-4)
    assert_same(load(out / "final"), expected.merge_and_unload())
    merged = run(tmp_path / "merged", task="export", model=out / "checkpoints/step-1") / "final"
    assert_same(load(merged), load(out / "final"))
