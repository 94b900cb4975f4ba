"""The exceptions. A notebook shows their message alone, since this package's frames say nothing."""

from __future__ import annotations


class Error(Exception):
    """A job was refused, or has failed."""

    __module__ = "baton"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(f"{message}\nhint: {hint}" if hint else message)
        self.message = message
        self.hint = hint

    def _render_traceback_(self) -> list[str]:
        return [f"baton.Error: {self}"]


class Interrupted(KeyboardInterrupt):
    """The job has stopped on an interrupt, and the same call resumes it."""

    __module__ = "baton"

    def _render_traceback_(self) -> list[str]:
        return [f"baton.Interrupted: {self}"]
