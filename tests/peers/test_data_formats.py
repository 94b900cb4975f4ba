"""The same rows give the same tokens and columns in every format that `datasets` keeps them in."""

import datetime
import decimal
import json
import os
import random
import shutil
import subprocess
import uuid

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from baton import BUILD, SOURCE
from mock_hub import hub_variables, serve_hub
from test_data_files import TEMPLATE, row_with_call

MODEL = {"path": str(SOURCE / "tests/fixtures/models/gpt2"), "chat_template": TEMPLATE}
CALLS = [
    ("count", {"shelf": 2}),
    ("buy", {"shop": 'Zoë\'s "corner"\n\t\\ 🥚'}),
    ("pack", {"boxes": [{"eggs": 6}, {"kilos": 0.1}, None]}),
    ("rest", {}),
]
ROWS = [
    row_with_call(*CALLS[i % 4]) | {"id": i, "note": None if i % 3 else "", "info": {"level": None}}
    for i in range(10)
]
ROWS[4]["info"] = None
ROWS[5]["info"] = {"level": 1.5}
TABLE = pyarrow.Table.from_pylist(ROWS)
DATASET = datasets.Dataset(TABLE)


def show(folder, train, variables=None, **data):
    """Each row's tokens and columns, and the process."""
    data = {"train": train, "max_tokens": 4096} | data
    config = {"task": "sft", "output_dir": "out", "model": MODEL, "data": data}
    (folder / "run.json").write_text(json.dumps(config))
    command = [BUILD / "tests/data/data_show", folder / "run.json", "--columns"]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    return [json.loads(line) for line in result.stdout.splitlines()], result


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_stream(path, table=TABLE):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


def save_with_leftovers(path):
    DATASET.save_to_disk(path, num_shards=3)
    datasets.load_from_disk(path).shuffle(seed=1)  # caches its indices beside the rows
    assert list(path.glob("cache-*.arrow"))


WRITERS = {
    "datasets.parquet": DATASET.to_parquet,
    "groups.PARQUET": lambda path: pyarrow.parquet.write_table(
        TABLE, path, row_group_size=3, compression="zstd", store_schema=False
    ),
    "stream.arrow": write_stream,
    "file.arrow": lambda path: pyarrow.feather.write_feather(TABLE, path, "zstd", chunksize=4),
    "pandas.feather": lambda path: TABLE.to_pandas(types_mapper=pandas.ArrowDtype).to_feather(path),
    "saved [v2]": save_with_leftovers,
    "dict": datasets.DatasetDict(test=DATASET.take(1), train=DATASET).save_to_disk,
    "json_feature": lambda path: datasets.Dataset.from_list(
        ROWS, on_mixed_types="use_json"
    ).save_to_disk(path),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    write_lines(folder / "rows.jsonl", ROWS)
    examples, result = show(folder, "rows.jsonl")
    assert [example["columns"] for example in examples] == ROWS, result.stderr
    return examples


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_tokens_and_columns_of_json_lines(tmp_path, expected, name):
    WRITERS[name](tmp_path / name)
    examples, result = show(tmp_path, name)
    assert [example["samples"] for example in examples] == [e["samples"] for e in expected], result
    for example, row in zip(examples, ROWS, strict=True):
        assert all(example["columns"][key] == row[key] for key in ("id", "note", "info", "tools"))


@pytest.mark.parametrize("layout", ["parquet", "arrow", "saved"])
def test_a_data_set_on_the_hub_gives_the_preview_of_json_lines(tmp_path, layout):
    repository = tmp_path / "hub" / "rows"
    (repository / "data").mkdir(parents=True)
    if layout == "saved":
        WRITERS["dict"](repository)
    else:
        writer = DATASET.to_parquet if layout == "parquet" else write_stream
        writer(repository / f"data/train-00000-of-00001.{layout}")
    write_lines(tmp_path / "rows.jsonl", ROWS)
    model = shutil.copytree(MODEL["path"], tmp_path / "model")
    sizes = json.loads((model / "config.json").read_text()) | {"n_positions": 4096}
    (model / "config.json").write_text(json.dumps(sizes))  # a preview reads no weights
    previews = []
    with serve_hub(tmp_path / "hub") as address:
        for train in ("rows.jsonl", "hf://datasets/owner/rows"):
            config = {"task": "sft", "output_dir": "out", "data": {"train": train}}
            config["model"] = MODEL | {"path": "model"}
            (tmp_path / "run.json").write_text(json.dumps(config))
            command = [BUILD / "coordinator/coordinator", "--config", tmp_path / "run.json"]
            variables = hub_variables(address, tmp_path / "home")
            previews.append(subprocess.check_output([*command, "--preview=99"], env=variables))
    assert previews[0] == previews[1] and b"row 9:" in previews[0]


def test_a_split_is_chosen_by_name_and_a_wrong_one_is_answered_with_the_right_ones(tmp_path):
    WRITERS["dict"](tmp_path / "dict")
    examples, result = show(tmp_path, "dict", split="test")
    assert len(examples) == 1 and "no effect" not in result.stderr
    mixture = [{"path": "dict", "split": "test", "weight": 1}, {"path": "dict/train", "weight": 1}]
    assert len(show(tmp_path, mixture)[0]) == 11
    result = show(tmp_path, "dict", eval="dict", eval_split="validation")[1]
    assert 'has no split "validation"' in result.stderr and "may be: test, train;" in result.stderr


# A column's type and value, and what a reward gets.
VALUES = [
    (pyarrow.bool_(), True, True),
    (pyarrow.int8(), -5, -5),
    (pyarrow.uint8(), 65, 65),
    (pyarrow.uint64(), 2**64 - 1, str(2**64 - 1)),
    (pyarrow.float32(), 0.1, 0.10000000149011612),
    (pyarrow.float64(), 2.0, 2.0),
    (pyarrow.list_(pyarrow.float64()), [1e-7, 1e15, -1.25e300], [1e-7, 1e15, -1.25e300]),
    (pyarrow.float64(), float("nan"), None),
    (pyarrow.float64(), float("-inf"), None),
    (pyarrow.decimal128(5, 2), decimal.Decimal("1.50"), 1.5),
    (pyarrow.large_string(), "é\x1b/\x7f", "é\x1b/\x7f"),
    (pyarrow.string_view(), "longer than twelve bytes", "longer than twelve bytes"),
    (pyarrow.binary(), b"\xff\0a", "\\xFF\\x00a"),
    (pyarrow.date32(), datetime.date(2024, 2, 1), "2024-02-01"),
    (pyarrow.time64("us"), datetime.time(3, 4, 10), "03:04:10"),
    (pyarrow.timestamp("ms"), datetime.datetime(2020, 1, 10), "2020-01-10 00:00:00"),
    (
        pyarrow.timestamp("us", "UTC"),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 500000, datetime.UTC),
        "2020-01-02 03:04:05.5+00",
    ),
    (pyarrow.uuid(), uuid.UUID(int=2**127 + 10).bytes, str(uuid.UUID(int=2**127 + 10))),
    (pyarrow.json_(), '{"a":[null,1]}', {"a": [None, 1]}),
    (pyarrow.dictionary(pyarrow.int8(), pyarrow.string()), "red", "red"),
    (pyarrow.large_list(pyarrow.int32()), [1, None], [1, None]),
    (pyarrow.list_(pyarrow.int16(), 2), [1, 2], [1, 2]),
    (pyarrow.map_(pyarrow.int32(), pyarrow.string()), [(1, None)], {"1": None}),
    (pyarrow.null(), None, None),
]
ALL_TYPES = pyarrow.table(
    {"text": ["a", "b"]}
    | {f'"{i}"': pyarrow.array([None, value], kind) for i, (kind, value, _) in enumerate(VALUES)}
)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_each_type_of_column_reaches_the_rewards(tmp_path, name):
    write = pyarrow.parquet.write_table if name == "a.parquet" else pyarrow.feather.write_feather
    write(ALL_TYPES, tmp_path / name)
    examples, result = show(tmp_path, name)
    assert result.returncode == 0, result.stderr
    nulls, values = (list(example["columns"].values())[1:] for example in examples)
    assert nulls == [None] * len(VALUES)
    assert repr(values) == repr([seen for _, _, seen in VALUES])


@pytest.mark.skipif("BATON_DUCKDB" not in os.environ, reason="BATON_DUCKDB is unset")
@pytest.mark.parametrize("table", [TABLE, ALL_TYPES])
def test_a_parquet_job_resumes_with_either_reader(tmp_path, table):
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    data = {"train": "a.parquet", "too_long": "truncate"}
    config = {"task": "sft", "output_dir": "out", "device": "cpu", "model": MODEL, "data": data}
    (tmp_path / "run.json").write_text(json.dumps(config))
    command = [BUILD / "coordinator/coordinator", "--config", tmp_path / "run.json", "--set"]
    variables = os.environ | {"TZ": "UTC"}
    subprocess.run([*command, "training.steps=1"], env=variables, check=True)
    subprocess.run([*command, "training.steps=2"], env=variables | {"BATON_DUCKDB": ""}, check=True)


@pytest.mark.parametrize("name", ["groups.PARQUET", "stream.arrow", "file.arrow"])
def test_a_damaged_file_never_crashes_and_one_cut_short_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    whole, generator = path.read_bytes(), random.Random(1)
    for cut in (b"", whole[: len(whole) // 2 + 1], b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(cut)
        assert f"{name}: not readable as" in show(tmp_path, name)[1].stderr
    for _ in range(10):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] ^= 0xFF
        path.write_bytes(damaged)
        assert show(tmp_path, name)[1].returncode in (0, 2)


def test_a_fault_is_named_with_its_file_and_row(tmp_path):
    datasets.Dataset.from_dict({"text": ["a", "b", None]}).save_to_disk(tmp_path / "saved")
    assert "data-00000-of-00001.arrow, row 3: " in show(tmp_path, "saved")[1].stderr
    write_stream(
        tmp_path / "a.arrow",
        pyarrow.table({"text": ["a"], "info": pyarrow.array(['1, "text": "b"'], pyarrow.json_())}),
    )
    assert "row 1: info: not valid JSON" in show(tmp_path, "a.arrow")[1].stderr
    (tmp_path / "saved/data-00000-of-00001.arrow").unlink()
    assert "data-00000-of-00001.arrow: No such file" in show(tmp_path, "saved")[1].stderr
