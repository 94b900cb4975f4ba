"""An export names the generic tokenizer class, and keeps the defaults of the source's class."""

import json
import shutil

import pytest
from baton import SOURCE, run
from models import ARCHITECTURES, WRAPPERS
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoTokenizer

MODELS = SOURCE / "tests/fixtures/models"
SPECIAL = [
    *("<unk>", "<s>", "</s>", "<bos>", "<eos>", "<pad>", "<mask>", "<|endoftext|>", "<|padding|>"),
    *("▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>", "<FILL_ME>"),
]
CLASSES = ["CodeLlama", "GPT2", "GPTNeoX", "Gemma", "Llama", "Qwen2", "Qwen3_5", "Bloom"]


def make_tokenizer():
    tokenizer = Tokenizer(BPE({piece: index for index, piece in enumerate(SPECIAL + ["a"])}, []))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def assert_export_keeps_defaults(folder, architecture, tokenizer, **settings):
    start = shutil.copytree(MODELS / architecture, folder / "model")
    tokenizer.save(str(start / "tokenizer.json"))
    (start / "tokenizer_config.json").write_text(json.dumps(settings))
    final = run(folder / "export", task="export", model=start) / "final"
    before, after = AutoTokenizer.from_pretrained(start), AutoTokenizer.from_pretrained(final)
    assert after.padding_side == before.padding_side
    assert after.truncation_side == before.truncation_side
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()


@pytest.mark.parametrize("name", CLASSES)
def test_a_named_class(tmp_path, name):
    assert_export_keeps_defaults(
        tmp_path, "llama", make_tokenizer(), tokenizer_class=f"{name}TokenizerFast"
    )


@pytest.mark.parametrize("settings", [{}, dict(tokenizer_class="LlamaTokenizer")])
@pytest.mark.parametrize("architecture", sorted({*ARCHITECTURES, *WRAPPERS} - {"opt", "opt-350m"}))
def test_the_class_that_an_architecture_gets(tmp_path, architecture, settings):
    """OPT gets its published tokens, where transformers would fall back on GPT-2's."""
    assert_export_keeps_defaults(tmp_path, architecture, make_tokenizer(), **settings)


def test_a_byte_level_tokenizer_is_not_llamas(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel()])
    assert_export_keeps_defaults(tmp_path, "llama", tokenizer, tokenizer_class="LlamaTokenizer")


@pytest.mark.parametrize("name, side", [("GemmaTokenizer", "right"), ("TokenizersBackend", "left")])
def test_the_padding_of_tokenizer_json_comes_first(tmp_path, name, side):
    tokenizer = make_tokenizer()
    tokenizer.enable_padding(direction=side, pad_id=SPECIAL.index("<pad>"), pad_token="<pad>")
    assert_export_keeps_defaults(tmp_path, "llama", tokenizer, tokenizer_class=name)
