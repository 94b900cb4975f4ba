"""Finds Apache Arrow's C++ libraries for the build, in the form that every system can get them.

Few distributions package them, but pyarrow's wheel holds them with their headers, and they need no
Python. Unless this Python has a recent pyarrow, pip unpacks one into ~/.cache/baton.

Prints, a line each: the headers' folder, libarrow, libparquet, and the files of their licence.
"""

from __future__ import annotations

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

OLDEST_MAJOR_VERSION = 21
VERSION = "27.0.0"
WHEELS_PYTHON = "3.12"  # any that has a wheel will do, since none of its Python is run


def find_in(folders: list[str]) -> list[Path]:
    for found in importlib.metadata.distributions(name="pyarrow", path=folders):
        package = Path(str(found.locate_file("pyarrow")))
        libraries = [*package.glob("libarrow.so.*"), *package.glob("libparquet.so.*")]
        licences = [
            Path(str(file.locate()))
            for file in found.files or []
            if file.name in ("LICENSE.txt", "NOTICE.txt") and file.parts[0].endswith(".dist-info")
        ]
        if int(found.version.split(".")[0]) >= OLDEST_MAJOR_VERSION and len(libraries) == 2:
            return [package / "include", *libraries, *licences]
    return []


def fetch() -> list[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton")
    folder = cache / f"arrow-{VERSION}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as partial:
            unpacked = Path(partial, "arrow")
            command = [sys.executable, "-m", "pip", "install", f"pyarrow=={VERSION}", "--quiet"]
            command += ["--no-deps", "--no-compile", "--only-binary=:all:"]
            command += [f"--python-version={WHEELS_PYTHON}", f"--target={unpacked}"]
            if subprocess.run(command, stdout=sys.stderr).returncode != 0:
                sys.exit(f"pip cannot fetch pyarrow {VERSION}")
            if not folder.exists():  # another build may have been quicker
                unpacked.rename(folder)
    return find_in([str(folder)]) or sys.exit(f"{folder} is damaged: remove it")


if __name__ == "__main__":
    print(*(find_in(sys.path) or fetch()), sep="\n")
