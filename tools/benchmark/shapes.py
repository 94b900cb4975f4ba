"""The shapes of well-known models, as folders that `"init": "random"` can start from."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def opt(hidden: int, layers: int, heads: int, **others: Any) -> Config:
    return {
        "model_type": "opt",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "ffn_dim": 4 * hidden,
        "word_embed_proj_dim": hidden,
        "vocab_size": 50272,
        "max_position_embeddings": 2048,
        "dropout": 0.0,
    } | others


def qwen2(hidden: int, layers: int, heads: int, kv_heads: int, ffn: int, **others: Any) -> Config:
    return {
        "model_type": "qwen2",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    } | others


def qwen3(hidden: int, layers: int, heads: int, kv_heads: int, ffn: int, **others: Any) -> Config:
    return qwen2(hidden, layers, heads, kv_heads, ffn, model_type="qwen3", head_dim=128, **others)


SHAPES: dict[str, Config] = {
    "opt-125m": opt(768, 12, 12),
    "opt-350m": opt(1024, 24, 16, word_embed_proj_dim=512, do_layer_norm_before=False),
    "opt-1.3b": opt(2048, 24, 32),
    "opt-6.7b": opt(4096, 32, 32),
    "bloom-7b1": {
        "model_type": "bloom",
        "hidden_size": 4096,
        "n_layer": 30,
        "n_head": 32,
        "vocab_size": 250880,
    },
    "distilgpt2": {
        "model_type": "gpt2",
        "n_embd": 768,
        "n_layer": 6,
        "n_head": 12,
        "vocab_size": 50257,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "qwen2.5-0.5b": qwen2(896, 24, 14, 2, 4864),
    "qwen2.5-1.5b": qwen2(1536, 28, 12, 2, 8960),
    "qwen2.5-7b": qwen2(3584, 28, 28, 4, 18944, vocab_size=152064, tie_word_embeddings=False),
    "qwen3-4b": qwen3(2560, 36, 32, 8, 9728),
    "qwen3-8b": qwen3(4096, 36, 32, 8, 12288, tie_word_embeddings=False),
    "qwen3-32b": qwen3(5120, 64, 64, 8, 25600, tie_word_embeddings=False),
    # With the usual range, the layers' outputs swamp the embeddings, all tokens of a sequence come
    # to look alike, and they choose the same few experts. This one leaves the choice to the token.
    "qwen3-30b-a3b": qwen3(2048, 48, 32, 4, 6144, tie_word_embeddings=False)
    | {
        "model_type": "qwen3_moe",
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "initializer_range": 1e-4,
    },
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2560,
        "num_hidden_layers": 32,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "intermediate_size": 9216,
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "tie_word_embeddings": True,
    },
}

END_ID = 2


def write_tokenizer(folder: Path, size: int) -> None:
    """Writes a tokenizer with a token for each byte, and a numbered word for every other id."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    tokens = ["<s>", "<pad>", "</s>", *letters]
    tokens += [f"w{number}" for number in range(len(tokens), size)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokens[END_ID]}))


def random_model(parent: Path, shape: str) -> Config:
    """Returns run.json's value for a model of that shape, whose folder it makes under `parent`."""
    folder = parent / shape
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"eos_token_id": END_ID}))
        write_tokenizer(folder, SHAPES[shape]["vocab_size"])
    return {"path": str(folder), "init": "random"}
