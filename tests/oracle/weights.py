"""Writes tests/fixtures/weights: the tiny models, as torch, transformers and peft save them."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
MODELS = FIXTURES / "models"
OUTPUT = FIXTURES / "weights"

Tensors = dict[str, torch.Tensor]


def load_model(name: str, dtype: torch.dtype) -> Any:
    reward = name.endswith("-reward")
    loader = AutoModelForSequenceClassification if reward else AutoModelForCausalLM
    return loader.from_pretrained(MODELS / name, dtype=dtype)


def load_tensors(name: str, old_prefix: str, new_prefix: str, dtype: torch.dtype) -> Tensors:
    tensors = load_file(MODELS / name / "model.safetensors")
    return {key.replace(old_prefix, new_prefix): value.to(dtype) for key, value in tensors.items()}


def new_folder(name: str) -> Path:
    (OUTPUT / name).mkdir(parents=True)
    return OUTPUT / name


def save_zip() -> None:
    """A state_dict with a tied pair, a matrix stored by columns, a view and a parameter."""
    state = load_model("opt-350m", torch.bfloat16).state_dict()
    layer = "model.decoder.layers.0."
    state[layer + "fc1.weight"] = state[layer + "fc1.weight"].T.contiguous().T
    state[layer + "fc1.bias"] = torch.cat(
        [state[layer + "fc1.bias"].flip(0)[:5], state[layer + "fc1.bias"]]
    )[5:]
    state[layer + "fc2.bias"] = torch.nn.Parameter(state[layer + "fc2.bias"])
    torch.save(state, new_folder("zip") / "pytorch_model.bin")


def save_legacy() -> None:
    """As the hub's GPT-2: bare names, fp32, the attention masks, and no archive."""
    tensors = load_tensors("gpt2", "transformer.", "", torch.float32)
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    tensors["h.1.mlp.c_fc.weight"] = tensors["h.1.mlp.c_fc.weight"].T.contiguous().T
    path = new_folder("legacy") / "pytorch_model.bin"
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def save_zip_shards() -> None:
    """Two pickle protocols, and of the tied pair only the head."""
    tensors = load_tensors("bloom", "transformer.", "", torch.bfloat16)
    tensors["lm_head.weight"] = tensors.pop("word_embeddings.weight")
    folder = new_folder("zip-shards")
    files: dict[str, str] = {}
    for index, protocol in enumerate([2, 4]):
        file = f"pytorch_model-{index + 1:05}-of-00002.bin"
        shard = dict(list(tensors.items())[index::2])
        torch.save(shard, folder / file, pickle_protocol=protocol)
        files |= dict.fromkeys(shard, file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}) + "\n")


def save_deepspeed_chat() -> None:
    tensors = load_tensors("opt-350m-reward", "model.", "rwtranrsformer.", torch.float16)
    tensors["v_head.weight"] = tensors.pop("score.weight")
    torch.save(tensors, new_folder("deepspeed-chat") / "pytorch_model.bin")


def save_safetensors_shards() -> None:
    model = load_model("llama", torch.bfloat16)
    model.save_pretrained(new_folder("safetensors-shards"), max_shard_size="30KB")


def save_adapter(name: str, **options: Any) -> None:
    """The adapter, and beside it the model that peft makes by merging it."""
    torch.manual_seed(0)
    task = "SEQ_CLS" if name.endswith("-reward") else "CAUSAL_LM"
    config = LoraConfig(task_type=task, init_lora_weights=False, **options)
    model = get_peft_model(load_model(name, torch.float32), config)
    model.peft_config["default"].base_model_name_or_path = f"models/{name}"
    folder = new_folder(f"adapter-{name}")
    model.save_pretrained(folder, safe_serialization=name != "gpt2", save_embedding_layers=False)
    (folder / "README.md").unlink()
    model.merge_and_unload().save_pretrained(new_folder(f"merged-{name}"))


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    save_zip()
    save_legacy()
    save_zip_shards()
    save_deepspeed_chat()
    save_safetensors_shards()
    save_adapter("bloom", r=3, lora_alpha=5, target_modules="all-linear")
    save_adapter(
        "gpt2", r=8, use_rslora=True, target_modules=r".*(c_attn|mlp\.c_proj)", fan_in_fan_out=True
    )
    save_adapter("llama-reward", r=12, lora_alpha=6, target_modules=["v_proj", "up_proj"])
    for file in ["config.json", "generation_config.json"]:  # the tests take the models' own
        for path in OUTPUT.glob(f"*/{file}"):
            path.unlink()


if __name__ == "__main__":
    main()
