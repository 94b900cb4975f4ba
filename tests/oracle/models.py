"""Writes tests/fixtures/models: a tiny random model, and a reward model, of each architecture."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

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
}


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
            elif tensor.dim() == 1:  # of either sign, or a tied head would repeat its input
                tensor.copy_(0.8 * noise.sign() + 0.25 * noise)
            else:
                is_conv1d = isinstance(module, transformers.Conv1D)
                tensor.copy_(1.4 * noise / tensor.shape[0 if is_conv1d else 1] ** 0.5)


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


@torch.no_grad()
def write_model(folder, architecture, seed, reward=False, ends_often=True, **overrides):
    """Saves a random model in bf16, whose values every data type that Baton has can hold."""
    settings = dict(
        ARCHITECTURES[architecture],
        num_hidden_layers=2,
        vocab_size=VOCABULARY,
        bos_token_id=END_ID,
        eos_token_id=END_ID,
        pad_token_id=None,
    )
    config = AutoConfig.for_model(**(settings | overrides))
    generator = torch.Generator().manual_seed(seed)
    if reward:
        config.num_labels = 1
        model = AutoModelForSequenceClassification.from_config(config)
        randomize(model, generator)
    else:
        model = AutoModelForCausalLM.from_config(config)
        randomize(model, generator)
        if ends_often:
            favour_ending(model, generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    make_tokenizer(architecture).save(str(folder / "tokenizer.json"), pretty=False)
    special = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token=END, eos_token=END)
    (folder / "tokenizer_config.json").write_text(json.dumps(special, indent=2) + "\n")


def main():
    transformers.logging.disable_progress_bar()
    shutil.rmtree(FOLDER, ignore_errors=True)
    for seed, architecture in enumerate(ARCHITECTURES):
        write_model(FOLDER / architecture, architecture, seed)
        write_model(FOLDER / f"{architecture}-reward", architecture, 100 + seed, reward=True)


if __name__ == "__main__":
    main()
