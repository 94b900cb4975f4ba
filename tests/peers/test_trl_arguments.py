"""docs/from-trl.md names every argument that TRL has, no other, and only keys that Baton has."""

import dataclasses
import inspect
import json
import re
import subprocess
from fnmatch import filter as matching

import baton
import pytest
import trl

KINDS = ["SFT", "DPO", "Reward", "GRPO", "Distillation"]
PAGE = (baton.SOURCE / "docs" / "from-trl.md").read_text()
SECTION = PAGE.split("## TRL's arguments")[1].split("\n## ")[0]
WITH_KEYS, WITHOUT_KEYS = (table for table in SECTION.split("\n\n") if table.startswith("|"))


def names(table, column):
    cells = [line.split("|")[1 + column] for line in table.strip().splitlines()]
    return {name for cell in cells for name in re.findall("`(.+?)`", cell)}


def fields(kind):
    return {field.name for field in dataclasses.fields(getattr(trl, f"{kind}Config")) if field.init}


def keys(schema, prefix=""):
    """Dotted, with N for a list's items."""
    for shape in schema.get("anyOf", [schema]):
        for name, inner in shape.get("properties", {}).items():
            yield prefix + name
            yield from keys(inner, f"{prefix}{name}.")
        if "items" in shape:
            yield from keys(shape["items"], f"{prefix}N.")


@pytest.fixture(scope="module")
def baton_keys():
    command = [baton.BUILD / "coordinator" / "coordinator", "--schema"]
    return set(keys(json.loads(subprocess.check_output(command))))


@pytest.mark.parametrize("kind", KINDS)
def test_every_argument_is_on_the_page(kind):
    patterns = names(WITH_KEYS, 0) | names(WITHOUT_KEYS, 0)
    covered = {name for pattern in patterns for name in matching(fields(kind), pattern)}
    assert fields(kind) - covered == set()


def test_every_argument_on_the_page_is_trls():
    real = set()
    for kind in KINDS:
        real |= fields(kind) | set(inspect.signature(getattr(trl, f"{kind}Trainer")).parameters)
    patterns = names(WITH_KEYS, 0) | names(WITHOUT_KEYS, 0)
    assert [pattern for pattern in patterns if not matching(real, pattern)] == []


def test_every_key_on_the_page_is_batons(baton_keys):
    assert names(WITH_KEYS, 1) - baton_keys == set()


def test_no_argument_that_is_said_to_have_no_key_has_one_of_its_name(baton_keys):
    namesakes = names(WITHOUT_KEYS, 0) & {key.split(".")[-1] for key in baton_keys}
    assert namesakes <= names(WITH_KEYS, 0)  # which another trainer gives another meaning
