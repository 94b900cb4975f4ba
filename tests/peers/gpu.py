"""What the tests that need a GPU share."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from benchmark.shapes import SHAPES, random_model

needs_gpu = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no GPU")


def shared_data(name):
    if "BATON_TEST_DATA" not in os.environ:
        pytest.skip("BATON_TEST_DATA is not set")
    return Path(os.environ["BATON_TEST_DATA"]).resolve() / name


def random_opt(folder, shape):
    """An OPT of that shape with random weights, and the real tokenizer."""
    model = random_model(folder, shape)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / shape / name).unlink()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(shared_data("tok-opt") / name, folder / shape / name)
    return model


def write_prompts(path, lengths, vocabulary=SHAPES["opt-125m"]["vocab_size"]):
    draw = random.Random(0)
    rows = [dict(prompt_ids=draw.choices(range(4, vocabulary), k=length)) for length in lengths]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
