"""Writes tests/fixtures/layers: a Qwen3 whose layers differ in more than a config.json can say.

It has the model, a PEFT adapter for it, the log-probs of one sequence with and without that, and
the weights after one step of gradient descent on either. tests/layers/ has the same LAYERS.
"""

import copy
import json
import shutil
from pathlib import Path

import torch
import transformers
from models import randomize
from peft import LoraConfig, get_peft_model
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "layers"
VOCABULARY, TOKENS = 50, 71

# Heads, key heads, head size, attention's biases, rotary base (0 for none), MLP width.
NARROW, WIDE, UNROTATED = (
    (2, 1, 8, False, 1e4, 24),
    (4, 2, 8, True, 50, 56),
    (2, 2, 16, False, 0, 8),
)
LAYERS = [NARROW, WIDE, NARROW, UNROTATED, WIDE]
TYPES = ["sliding_attention" if layer == WIDE else "full_attention" for layer in LAYERS]


def make_layer(config, number):
    heads, kv_heads, head_size, biases, base, width = LAYERS[number]
    own = copy.deepcopy(config)
    own.num_attention_heads, own.num_key_value_heads, own.head_dim = heads, kv_heads, head_size
    own.attention_bias, own.intermediate_size = biases, width
    own.rope_parameters = dict(rope_type="default", rope_theta=float(base or 1))
    rotary = Qwen3RotaryEmbedding(own)

    def rotate(_, arguments, keywords):
        positions = keywords["position_ids"] * (base != 0)
        return arguments, keywords | dict(position_embeddings=rotary(arguments[0], positions))

    layer = Qwen3DecoderLayer(own, number)
    layer.register_forward_pre_hook(rotate, with_kwargs=True)
    return layer


@torch.no_grad()
def make_model():
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=len(LAYERS),
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        intermediate_size=24,
        max_position_embeddings=128,
        use_sliding_window=True,
        sliding_window=5,
        layer_types=TYPES,
    )
    model = Qwen3ForCausalLM(config)
    for number in range(len(LAYERS)):
        model.model.layers[number] = make_layer(model.config, number)
    randomize(model, torch.Generator().manual_seed(0))
    return model


def step(model, tokens):
    """Subtracts the gradient of the mean cross-entropy, and returns the log-probs from before."""
    logits = model(tokens[None, :-1], use_cache=False).logits[0]
    logprobs = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    (-logprobs.mean()).backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1).step()
    return logprobs.tolist()


def main():
    transformers.logging.disable_progress_bar()
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (TOKENS,))

    model = make_model()
    model.save_pretrained(FOLDER / "model")
    logprobs = dict(whole=step(model, tokens))
    model.save_pretrained(FOLDER / "whole")

    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    lora = LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(make_model(), lora)
    lora.target_modules = targets  # a list, which is saved in a fixed order
    adapted.save_pretrained(FOLDER / "adapter", save_embedding_layers=False)
    logprobs["lora"] = step(adapted, tokens)
    adapted.merge_and_unload().save_pretrained(FOLDER / "lora")

    (FOLDER / "results.json").write_text(json.dumps(logprobs | dict(tokens=tokens.tolist())) + "\n")
    unread = ["*/generation_config.json", "whole/config.json", "lora/config.json", "*/README.md"]
    for pattern in unread:
        for path in FOLDER.glob(pattern):
            path.unlink()


if __name__ == "__main__":
    main()
