"""The folder in which a job's rows and functions are put for the engine to read."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path
from typing import IO

from ._errors import Error

DIGEST_DIGITS = 16
STORED_NAME = re.compile(rf".+-[0-9a-f]{{{DIGEST_DIGITS}}}\.(jsonl|arrow|pickle)")


class Inputs:
    """Files are named by their contents, so a call that is refused replaces no earlier one's rows.

    The folder is made at its first use, and locked from then until the end of the `with`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.used: set[Path] = set()
        self.replaced: dict[str, bytes] = {}  # of the files that have fixed names
        self.lock: IO[bytes] | None = None

    def __enter__(self) -> Inputs:
        return self

    def __exit__(self, *_: object) -> None:
        if self.lock:
            self.lock.close()

    def claim(self) -> None:
        if self.lock:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = open(self.folder / "lock", "wb")
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                f"another job is running in {self.folder.parent}",
                "stop it, or choose another output_dir",
            ) from None

    def store(self, name: str, write: Callable[[IO[bytes]], object]) -> Path:
        """Any {digest} in `name` is filled in. Only its owner can read the file."""
        try:
            self.claim()
            descriptor, partial = tempfile.mkstemp(dir=self.folder, suffix=".partial")
            try:
                digest = hashlib.sha256()
                with open(descriptor, "w+b") as file:
                    write(file)
                    file.seek(0)
                    while block := file.read(1 << 20):
                        digest.update(block)
                path = self.folder / name.format(digest=digest.hexdigest()[:DIGEST_DIGITS])
                if path.name == name and path.exists():
                    self.replaced.setdefault(name, path.read_bytes())
                os.replace(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)
        except OSError as failure:
            raise Error(f"output_dir: cannot write to {self.folder}: {failure}") from None
        self.used.add(path)
        return path

    def restore(self) -> None:
        """Puts back what this call has replaced."""
        for name, contents in self.replaced.items():
            self.store(name, methodcaller("write", contents))

    def remove_unused(self) -> None:
        for path in self.folder.iterdir() if self.lock else []:
            if STORED_NAME.fullmatch(path.name) and path not in self.used:
                with contextlib.suppress(OSError):
                    path.unlink()
