"""Files that Python's csv, glob and pandas write or find give the tokens of the same JSON Lines."""

import csv
import glob
import json
import os
import random
import subprocess
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from baton import BUILD, SOURCE

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


def read(folder, pattern):
    """The examples of a job whose config is in `folder`, and what it said."""
    config = {
        "task": "sft",
        "output_dir": "out",
        "model": {"path": str(SOURCE / "tests/fixtures/models/gpt2"), "chat_template": TEMPLATE},
        "data": {"train": pattern, "max_tokens": 4096},
    }
    (folder / "run.json").write_text(json.dumps(config))
    command = [BUILD / "tests/data/data_show", folder / "run.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines(), result.stderr


def assert_reads_as(folder, pattern, rows):
    (folder / "expected").write_text("\n".join(map(json.dumps, rows)))
    examples, said = read(folder, pattern)
    assert len(examples) == len(rows) > 0
    assert examples == read(folder, "expected")[0]
    return said


@pytest.mark.parametrize(
    "pattern",
    ["data/**/*.jsonl", "**/a.jsonl", "data/**/y/**/*.jsonl", "data/*/*.jsonl", "d*/[a-c].jsonl"],
)
def test_globs_find_what_pythons_do(tmp_path, pattern):
    folder = tmp_path / "exp [v2]"
    for inside in ("", "x/", "x-1/", "x/y/", "x/y/y/", "y/", ".cache/"):
        for name in ("a.jsonl", "B.jsonl", "._a.jsonl", "c.json"):
            path = folder / "data" / inside / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"text": f"data/{inside}{name}"}))
    found = sorted(set(glob.glob(pattern, root_dir=folder, recursive=True)))
    assert_reads_as(folder, pattern, [{"text": name} for name in found])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE])
@pytest.mark.parametrize("seed", range(10))
def test_tsv_as_the_csv_module_writes_it(tmp_path, seed, quoting):
    generator = random.Random(seed)
    pieces = ["a", "b c", '"', '" ', ","] + ([] if quoting == csv.QUOTE_NONE else ["\t", "\n"])
    texts = ["".join(generator.choices(pieces, k=3)) + "." for _ in range(30)]
    rows = [{"text": text, "label": "1"} for text in texts]
    columns = generator.sample(["text", "label"], 2)
    quote = None if quoting == csv.QUOTE_NONE else '"'
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter="\t", quoting=quoting, quotechar=quote)
        writer.writeheader()
        writer.writerows(rows)
    said = assert_reads_as(tmp_path, "a.tsv", rows)
    assert ("quotes are text" in said) == (quoting == csv.QUOTE_NONE)


@pytest.mark.skipif("BATON_TEST_DATA" not in os.environ, reason="BATON_TEST_DATA is not set")
def test_the_imdb_sentences_with_a_header(tmp_path):
    sentences = Path(os.environ["BATON_TEST_DATA"], "sentiment-sentences/imdb_labelled.txt")
    (tmp_path / "a.tsv").write_bytes(b"text\tlabel\n" + sentences.read_bytes())
    with open(tmp_path / "a.tsv", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len(rows) == 1000
    assert "a.tsv, line 21: no cell is taken as quoted" in assert_reads_as(tmp_path, "a.tsv", rows)


def row_with_call(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {key: {"description": f"The {key}."} for key in arguments}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
    return {
        "messages": [
            {"role": "user", "content": "Eggs?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ],
        "tools": [{"type": "function", "function": tool}],
    }


def test_parquet_calls_keep_their_own_arguments(tmp_path):
    rows = [
        row_with_call("count", {"shelf": 2}),
        row_with_call("buy", {"shop": "corner"}),
        row_with_call("pack", {"boxes": [{"eggs": 6}, {"kilos": 0.1}, None]}),
        row_with_call("rest", {}),
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert_reads_as(tmp_path, "a.parquet", rows)


def test_parquet_keeps_a_null_that_was_written_as_json(tmp_path):
    def with_types(arguments):
        string = pyarrow.string()
        function = pyarrow.struct({"name": string, "arguments": arguments})
        calls = pyarrow.list_(pyarrow.struct({"type": string, "function": function}))
        return pyarrow.list_(
            pyarrow.struct({"role": string, "content": string, "tool_calls": calls})
        )

    arguments = {"shelf": None}
    stored = row_with_call("count", json.dumps(arguments))["messages"]
    column = pyarrow.array([stored], with_types(pyarrow.string())).cast(with_types(pyarrow.json_()))
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), tmp_path / "a.parquet")
    rows = [{"messages": row_with_call("count", arguments)["messages"]}]
    assert_reads_as(tmp_path, "a.parquet", rows)
