"""Writes tests/fixtures/models: a tiny random model, and a reward model, of each architecture.

With names as arguments it writes only those models.
"""

import copy
import json
import shutil
import sys
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)
from transformers.modeling_layers import GenericForSequenceClassification

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "models"

END = "<|end|>"
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "Ġ s", "a t", "in g", "Ġ w"]
END_ID = 256 + len(MERGES)
VOCABULARY = END_ID + 3  # two rows that no text reaches, as in most published models
STARTS_WITH_END = {"opt", "opt-350m", "llama", "mistral"}  # their tokenizers add a start token

OPT = dict(model_type="opt", hidden_size=32, ffn_dim=48, num_attention_heads=4, dropout=0.0)
ROTARY = dict(
    hidden_size=32,
    intermediate_size=40,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,  # leaves one frequency alone, blends one and divides two
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN = dict(rope_type="yarn", rope_theta=50.0, factor=8.0, original_max_position_embeddings=32)
SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
PHI3 = dict(
    ROTARY,
    model_type="phi3",
    num_attention_heads=2,
    num_key_value_heads=1,
    rope_parameters=dict(
        rope_type="longrope",
        rope_theta=100.0,
        partial_rotary_factor=0.5,
        short_factor=[1.0, 1.2, 1.5, 2.0],
        long_factor=[1.1, 2.0, 4.0, 9.0],
    ),
)
QWEN3_5 = dict(
    ROTARY,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    rope_parameters=dict(
        rope_type="default", rope_theta=100.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]
    ),
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
)
ARCHITECTURES = {
    "opt": dict(OPT, max_position_embeddings=512),
    "opt-350m": dict(
        OPT, max_position_embeddings=256, word_embed_proj_dim=16, do_layer_norm_before=False
    ),
    "bloom": dict(model_type="bloom", hidden_size=24, n_head=3),
    "gpt2": dict(
        model_type="gpt2",
        n_embd=24,
        n_head=3,
        n_positions=256,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    ),
    "llama": dict(
        ROTARY, model_type="llama", rope_parameters=LLAMA3_ROPE, tie_word_embeddings=False
    ),
    "mistral": dict(
        ROTARY,
        model_type="mistral",
        num_key_value_heads=1,
        sliding_window=11,
        tie_word_embeddings=False,
    ),
    "qwen2": dict(ROTARY, model_type="qwen2", tie_word_embeddings=True),
    "qwen3": dict(
        ROTARY, model_type="qwen3", hidden_size=24, head_dim=16, tie_word_embeddings=True
    ),
    "gemma3_text": dict(
        ROTARY,
        model_type="gemma3_text",
        head_dim=16,
        query_pre_attn_scalar=24,
        sliding_window=11,
        layer_types=SLIDING_THEN_FULL,
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=100.0),
            full_attention=dict(rope_type="linear", rope_theta=1000.0, factor=3.0),
        ),
    ),
    "smollm3": dict(
        ROTARY,
        model_type="smollm3",
        no_rope_layer_interval=2,
        use_sliding_window=True,
        sliding_window=11,
    ),
    "olmo2": dict(ROTARY, model_type="olmo2", attention_bias=True),
    "olmo3": dict(
        ROTARY,
        model_type="olmo3",
        head_dim=16,
        sliding_window=11,
        layer_types=SLIDING_THEN_FULL,
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=500.0), full_attention=YARN
        ),
    ),
    "phi3": dict(PHI3, original_max_position_embeddings=192, sliding_window=37),
    "granite": dict(
        ROTARY,
        model_type="granite",
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        attention_multiplier=0.2,
        logits_scaling=1.5,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
    ),
    "ministral3": dict(
        ROTARY,
        model_type="ministral3",
        head_dim=16,
        rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.4),
    ),
    "qwen3_5_text": dict(
        QWEN3_5,
        model_type="qwen3_5_text",
        num_hidden_layers=3,
        full_attention_interval=2,
        tie_word_embeddings=True,
    ),
    "qwen3_5_moe_text": dict(
        QWEN3_5,
        model_type="qwen3_5_moe_text",
        full_attention_interval=2,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_value_head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=16,
    ),
    "qwen3_moe": dict(
        ROTARY,
        model_type="qwen3_moe",
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        norm_topk_prob=True,
    ),
}
VISION = dict(
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=1,
    image_size=8,
    patch_size=4,
)
QWEN_VISION = dict(
    depth=1,
    hidden_size=8,
    intermediate_size=8,
    num_heads=1,
    patch_size=2,
    out_hidden_size=32,
    num_position_embeddings=4,
)
# Multimodal models: the architecture of the language model in each, and the wrapper's own keys.
WRAPPERS = {
    "gemma3": ("gemma3_text", dict(vision_config=VISION, mm_tokens_per_image=4)),
    "mistral3": ("ministral3", dict(vision_config=VISION, tie_word_embeddings=False)),
    "qwen3_5": ("qwen3_5_text", dict(vision_config=QWEN_VISION, tie_word_embeddings=True)),
    "qwen3_5_moe": ("qwen3_5_moe_text", dict(vision_config=QWEN_VISION)),
}
# These differ from one of the above in a forward pass or in their files, and have no reward model.
VARIANTS = {
    "phi3-long": dict(PHI3, original_max_position_embeddings=2),
    "qwen3_moe-unstacked": ARCHITECTURES["qwen3_moe"],  # with a tensor for each expert
}


class GraniteForSequenceClassification(
    GenericForSequenceClassification, transformers.GranitePreTrainedModel
):
    """transformers has no such class, so this is its usual head on Granite's body."""


class Qwen3_5MoeForSequenceClassification(
    GenericForSequenceClassification, transformers.Qwen3_5MoePreTrainedModel
):
    """Nor this."""

    config_class = transformers.Qwen3_5MoeTextConfig


MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING._extra_content |= {
    transformers.GraniteConfig: GraniteForSequenceClassification,
    transformers.Qwen3_5MoeTextConfig: Qwen3_5MoeForSequenceClassification,
}


def policy_class(folder):
    """The class that a language model's folder names, which for a wrapper is not a CausalLM."""
    return getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])


def make_tokenizer(architecture):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [m.replace(" ", "") for m in MERGES]
    merges = [tuple(merge.split()) for merge in MERGES]
    tokenizer = Tokenizer(BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    if architecture in STARTS_WITH_END:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{END} $A", special_tokens=[(END, END_ID)]
        )
    return tokenizer


def randomize(model, generator):
    """Makes every tensor matter: usual initial values hide a dropped bias or a uniform softmax."""
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            noise = torch.randn(tensor.shape, generator=generator)
            if name == "bias":
                tensor.copy_(0.1 * noise)
            elif name == "A_log":  # the heads remember from a few tokens to hundreds
                tensor.copy_(torch.linspace(-5, -1, len(tensor)) + 0.25 * noise)
            elif isinstance(module, torch.nn.Conv1d):
                tensor.copy_(0.5 * noise)
            elif tensor.dim() == 1:  # of either sign, or a tied head would repeat its input
                tensor.copy_(0.8 * noise.sign() + 0.25 * noise)
            else:
                input_axis = 0 if isinstance(module, transformers.Conv1D) else 1
                input_axis += tensor.dim() == 3  # a stack of experts
                tensor.copy_(1.4 * noise / tensor.shape[input_axis] ** 0.5)


def favour_ending(model, generator):
    """Raises the end token's chance to one in twenty, so that samples end at unequal lengths."""
    ids = torch.randint(END_ID, (16, 24), generator=generator)
    head = model.get_output_embeddings().weight
    while True:
        with torch.enable_grad():
            chance = model(ids).logits.softmax(-1)[..., END_ID].mean()
            (slope,) = torch.autograd.grad(chance, head)
        if chance >= 0.05:
            return
        head[END_ID] += 0.1 * slope[END_ID] / slope[END_ID].norm()


def make_config(architecture, **overrides):
    """A wrapper's overrides are its language model's."""
    tokens = dict(bos_token_id=END_ID, eos_token_id=END_ID, pad_token_id=None)
    if architecture in WRAPPERS:
        inner, keys = WRAPPERS[architecture]
        text = make_config(inner, **overrides)
        return AutoConfig.for_model(architecture, text_config=text, **copy.deepcopy(keys), **tokens)
    settings = dict(tokens, num_hidden_layers=2, vocab_size=VOCABULARY)
    settings |= (ARCHITECTURES | VARIANTS)[architecture] | overrides
    if types := settings.get("layer_types"):  # their pattern repeats
        settings["layer_types"] = list(islice(cycle(types), settings["num_hidden_layers"]))
    return AutoConfig.for_model(**copy.deepcopy(settings))


@torch.no_grad()
def write_model(
    folder, architecture, seed, reward=False, ends_often=True, stacked=True, **overrides
):
    """Saves a random model in bf16, whose values every data type that Baton has can hold."""
    config = make_config(architecture, **overrides)
    generator = torch.Generator().manual_seed(seed)
    if reward:
        config.num_labels = 1
        model = AutoModelForSequenceClassification.from_config(config)
        randomize(model, generator)
    else:
        kind = AutoModelForImageTextToText if architecture in WRAPPERS else AutoModelForCausalLM
        model = kind.from_config(config)
        randomize(model, generator)
        if ends_often:
            favour_ending(model, generator)
    stacked_experts = stacked and "_moe" in architecture and not architecture.endswith("-unstacked")
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not stacked_experts)
    make_tokenizer(architecture).save(str(folder / "tokenizer.json"), pretty=False)
    special = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token=END, eos_token=END)
    (folder / "tokenizer_config.json").write_text(json.dumps(special, indent=2) + "\n")


def main():
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or [*ARCHITECTURES, *WRAPPERS, *VARIANTS]:
        seed = list(ARCHITECTURES).index(name) if name in ARCHITECTURES else 0
        for folder in FOLDER / name, FOLDER / f"{name}-reward":
            shutil.rmtree(folder, ignore_errors=True)
        write_model(FOLDER / name, name, seed)
        if name in ARCHITECTURES:
            write_model(FOLDER / f"{name}-reward", name, 100 + seed, reward=True)


if __name__ == "__main__":
    main()
