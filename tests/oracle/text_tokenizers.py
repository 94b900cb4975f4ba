"""Writes tests/fixtures/text/tokenizers: small tokenizers of each style, and transformers' results.

With BATON_TEST_DATA set it also writes data.json, the digests of the public data sets' tokens.
"""

import gzip
import json
import os
import random
import shutil
import struct
import tempfile
import unicodedata
import zlib
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "text"
OUTPUT = FIXTURES / "tokenizers"

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"

WORDS = (
    "the cat sat on a mat and it's They'RE we'll I'd hello Hello world user assistant system "
    "think 1 12 2024 3.14 1,000 ٣٤ ½ naïve café cafe\u0301 Å A\u030a \u212b ſ 'ſ "
    "日本語 中文 한국어 \u1112\u1161\u11ab q\u0307\u0323 \u0958 привет مرحبا "
    "🙂 👩\u200d💻 (a) [b] a|b x_y -- - ... … 。 ! ? ▁"
).split(" ")
GAPS = [" "] * 8 + ["", "", "  ", "   ", "\n", "\n\n", "\r\n", "\t", " \n ", ", ", ". ", "\xa0"]
GAPS += ["\u180e", " \u180e ", "\x85", "\u2028", "\u3000", "\x1c", "\x00", "\ufeff"]
ADDED = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<left>", "<right>", "<both>"]
ADDED += ["<think>", "<thi", "<think>>", "zoë", "zoe\u0308", "two words"]


def sentence(generator: random.Random, words: list[str], count: int) -> str:
    return "".join(generator.choice(words) + generator.choice(GAPS) for _ in range(count))


def random_unicode(generator: random.Random, count: int) -> str:
    """Characters that Unicode 14 has assigned, with a bias to the blocks that have marks."""
    text = ""
    while len(text) < count:
        character = chr(generator.randrange(generator.choice([0x80, 0x400, 0x3100, 0x20000])))
        if unicodedata.category(character) not in ("Cn", "Cs"):
            text += character
    return text


def sample_texts() -> list[str]:
    generator = random.Random(1)
    texts = ["", " ", "  hello", "hello  ", "\n", "<s>", " <s> hello</s>hello", "a" * 300]
    texts += ["a <left> b <right> c  <both>\n d<both><left>", "unmerged unmergeds", "---a--b-"]
    texts += [sentence(generator, WORDS + ADDED, 10) for _ in range(30)]
    return texts + [random_unicode(generator, 16) for _ in range(20)]


def train(specials: list[str], byte_level: bool, **options: Any) -> Any:
    """Trains on unsplit text, so that any wrong boundary between words shows as a wrong merge."""
    generator = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if options.get("byte_fallback") else []
    trainer = trainers.BpeTrainer(
        vocab_size=750,
        special_tokens=specials + fallback,
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        show_progress=False,
    )
    corpus = [sentence(generator, WORDS, 6) for _ in range(3000)]
    if not byte_level:
        corpus = [text.replace("\x00", "") for text in corpus]  # as SentencePiece's trainer does
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"]
    if options.get("ignore_merges"):
        vocabulary["unmerged"] = len(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(m) for m in model["merges"]], **options))
    tokenizer.add_special_tokens(specials)
    if byte_level:
        tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def save(name: str, tokenizer: Any, **settings: Any) -> None:
    write_json(OUTPUT / name / "tokenizer.json", json.loads(tokenizer.to_str()))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 10**30}
    write_json(OUTPUT / name / "tokenizer_config.json", settings)


def save_two_files(name: str, tokenizer: Any, **files: Any) -> None:
    for stem, contents in files.items():
        write_json(OUTPUT / name / f"{stem}.json", contents)
    tokenizer.model.save(str(OUTPUT / name))


def start_with(tokenizer: Any, token: str) -> None:
    tokenizer.post_processor = TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def add_stripping_tokens(tokenizer: Any) -> None:
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, special=True),
            AddedToken("<thi", normalized=False),
            AddedToken("<think>", normalized=False),
        ]
    )


def split_bytes(*steps: Any) -> Any:
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def write_two_file_tokenizers() -> None:
    gpt2 = train(["<|endoftext|>"], True)
    size = gpt2.get_vocab_size()
    save_two_files("gpt2", gpt2, config={"model_type": "gpt2"}, added_tokens={"two words": size})
    end = {"content": "</s>", "normalized": True, "lstrip": False, "rstrip": False}
    roles = {"bos_token": end, "eos_token": end, "unk_token": end, "pad_token": "<pad>"}
    save_two_files(
        "opt",
        train(["<s>", "<pad>", "</s>", "<unk>"], True),
        config={"model_type": "opt"},
        tokenizer_config={"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True},
        special_tokens_map=roles,
    )
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "zoë"]
    added = {
        size + index: {"content": name, "special": "|" in name, "normalized": "<" not in name}
        for index, name in enumerate(names)
    }
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    save_two_files("qwen2", train([], True), tokenizer_config=settings)


def write_byte_level_tokenizers() -> None:
    llama3 = train([], True, ignore_merges=True)
    llama3.add_special_tokens(
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    )
    llama3.pre_tokenizer = split_bytes(pre.Split(Regex(LLAMA3), "isolated"))
    start_with(llama3, "<|begin_of_text|>")
    save("llama3", llama3, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")

    bloom = train(["<unk>", "<s>", "</s>", "<pad>"], True)
    bloom.pre_tokenizer = split_bytes(pre.Split(Regex(BLOOM), "isolated"))
    save("bloom", bloom, bos_token="<s>", eos_token="</s>")

    digits = train(["</s>"], True)
    digits.pre_tokenizer = pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=True)])
    add_stripping_tokens(digits)
    save("digits", digits, eos_token="</s>")

    splits = train(["<s>", "</s>"], True)
    splits.pre_tokenizer = split_bytes(
        pre.Split("\t", "removed"),
        pre.Split(".", "merged_with_previous"),
        pre.Split(Regex(r"\s"), "merged_with_next"),
        pre.Split("-", "contiguous"),
        pre.Split(Regex(r"[^!?]+"), "removed", invert=True),
        pre.Digits(False),
    )
    splits.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    save("splits", splits, eos_token="</s>")


def write_sentencepiece_tokenizers() -> None:
    specials = ["<unk>", "<s>", "</s>"]
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    for name in ("llama2", "mistral"):
        tokenizer = train(specials, False, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
        if name == "llama2":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
            tokenizer.add_tokens([AddedToken("two words", normalized=True)])
        else:
            tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
            add_stripping_tokens(tokenizer)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        start_with(tokenizer, "<s>")
        save(name, tokenizer, **roles)

    unknowns = train(specials, False, unk_token="<unk>", fuse_unk=True)
    unknowns.normalizer = normalizers.NFC()
    unknowns.pre_tokenizer = pre.Metaspace()
    unknowns.decoder = decoders.Metaspace()
    save("unknowns", unknowns, **roles)


def write_results(folder: Path, texts: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    generator = random.Random(2)
    ids = [tokenizer.encode(text) for text in texts]
    noise = [[generator.randrange(len(tokenizer) + 20) for _ in range(12)] for _ in range(30)]
    results = {
        "size": len(tokenizer),
        "end": tokenizer.eos_token_id,
        "ids": ids,
        "added_to_each": tokenizer.num_special_tokens_to_add(),
        "decoded": [
            [row, tokenizer.decode(row), tokenizer.decode(row, skip_special_tokens=True)]
            for row in ids[:20] + noise
        ],
    }
    write_json(folder / "results.json", results)


def read_texts(path: Path) -> list[str]:
    """A file's lines, or the values on them if it is JSON Lines."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    lines = [line for line in data.decode().split("\n") if line]
    if ".jsonl" not in path.suffixes:
        return lines
    return [text for line in lines for text in json.loads(line).values()]


def digest_data(data: Path) -> dict[str, Any]:
    paths = sorted([*data.glob("*/*.jsonl*"), *data.glob("*/*_labelled.txt")])
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(data / "tok-opt", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(OUTPUT / "opt" / name, Path(folder) / name)
        opt = AutoTokenizer.from_pretrained(folder)
    digests: dict[str, Any] = {}
    qwen2 = AutoTokenizer.from_pretrained(data / "tok-qwen2")
    for name, tokenizer in {"tok-opt": opt, "tok-qwen2": qwen2}.items():
        for path in paths:
            ids = [id for row in tokenizer(read_texts(path))["input_ids"] for id in row]
            digest = zlib.crc32(struct.pack(f"<{len(ids)}i", *ids))
            digests.setdefault(name, {})[str(path.relative_to(data))] = [len(ids), digest]
    return digests


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    write_two_file_tokenizers()
    write_byte_level_tokenizers()
    write_sentencepiece_tokenizers()
    texts = sample_texts()
    write_json(FIXTURES / "texts.json", texts)
    for folder in OUTPUT.iterdir():
        write_results(folder, texts)
    if "BATON_TEST_DATA" in os.environ:
        write_json(FIXTURES / "data.json", digest_data(Path(os.environ["BATON_TEST_DATA"])))


if __name__ == "__main__":
    main()
