"""Writes rows that are in memory to files, wherever a job's `data` has them."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import IO, Any

from ._errors import Error
from ._inputs import Inputs

# Those of a mixture's part, or of a named evaluation set.
PART_KEYS = {"path", "weight", "config", "split", "columns", "prompt_template"}
ARROW_BATCH_ROWS = 1000


def to_json(value: Any) -> Any:
    """For json's `default`: paths, other mappings, and NumPy's and PyTorch's values."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r:.80} has no form in JSON")


def is_of_datasets(value: Any, name: str) -> bool:
    """That package is slow to import, and whoever has one of its objects has imported it."""
    return isinstance(value, getattr(sys.modules.get("datasets"), name, ()))


def is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and "path" in value and value.keys() <= PART_KEYS


def write_lines(rows: Iterable[Any], key: str, file: IO[bytes]) -> None:
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise Error(
                f"{key}[{number}] is {row!r:.80}, and a row is a dict",
                'write rows such as {"prompt": "2+2=", "answer": "4"}',
            )
        try:
            file.write(json.dumps(row, default=to_json).encode() + b"\n")
        except (TypeError, ValueError) as failure:
            raise Error(f"{key}[{number}]: {failure}", "make it text, or remove it") from None


def write_arrow(dataset: Any, file: IO[bytes]) -> None:
    """Arrow keeps the columns' types, which tell the engine what nulls only pad a struct."""
    ipc = sys.modules["pyarrow"].ipc
    tables = dataset.with_format("arrow")
    with ipc.new_stream(file, tables[:0].schema) as writer:
        for table in tables.iter(ARROW_BATCH_ROWS):
            writer.write_table(table)


def store_rows(value: Any, key: str, inputs: Inputs) -> Any:
    """Returns the value of data.train or its like, with paths in the place of rows."""
    stem = key.split(".")[1]
    store_lines = functools.partial(inputs.store, stem + "-{digest}.jsonl")
    if value is None or isinstance(value, (str, os.PathLike)):
        return value
    if is_of_datasets(value, "Dataset"):
        if value.format["type"] == "custom":  # with_transform makes each row as it is read
            return store_lines(functools.partial(write_lines, value, key))
        return inputs.store(stem + "-{digest}.arrow", functools.partial(write_arrow, value))
    if is_part(value):
        return {**value, "path": store_rows(value["path"], f"{key}.path", inputs)}
    if isinstance(value, Mapping) and key == "data.eval":
        return {name: store_rows(rows, f"{key}.{name}", inputs) for name, rows in value.items()}
    if is_of_datasets(value, "DatasetDict"):
        raise Error(
            f"{key} is a DatasetDict, with the splits {', '.join(map(str, value))}",
            'choose one, as in dataset["train"]',
        )
    if not isinstance(value, (list, tuple)):
        raise Error(
            f"{key} is of the type {type(value).__name__}",
            "give a path, a list of dicts or a datasets.Dataset, which Dataset.from_pandas and "
            "Dataset.from_dict make; of a stream, take list(stream.take(N))",
        )
    if any(isinstance(item, Mapping) and not is_part(item) for item in value):
        return store_lines(functools.partial(write_lines, value, key))
    return [store_rows(item, f"{key}.{index}", inputs) for index, item in enumerate(value)]
