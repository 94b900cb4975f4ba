"""Shows what the coordinator prints: its lines, and below them its status on one line.

A notebook knows no escape sequence for moving the cursor, only the carriage return.
"""

from __future__ import annotations

import codecs
import re
import shutil
import time
from typing import TextIO

from ._errors import Error

# As common/terminal/terminal.c writes them: an erasure, and a status.
STATUS_START = "\x1b[?7l"
CONTROL = re.compile(r"\r\x1b\[J|\x1b\[\?7l(?P<status>.*?)\r\x1b\[\?7h", re.DOTALL)
# Messages name the job's file, which is this to the coordinator and nothing to the user.
JOB_FILE = "/dev/stdin"
JOB_FILE_PREFIX = re.compile(f"^(error: |){JOB_FILE}[:,] ")
REDRAW_SECONDS = 0.25
MAX_ERROR_LINES = 1000  # a reward may print "error: ", and the job go on for days


class Output:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unread = ""
        self.lines: list[str] = []  # not yet shown
        self.last_error: list[str] = []  # the lines from the last "error: " on
        self.held_error: list[str] = []
        self.status = self.drawn = ""
        self.drawn_at = 0.0

    def take(self, data: bytes) -> None:
        self.unread += self.decoder.decode(data)
        while control := CONTROL.search(self.unread):
            unfinished = self.take_lines(self.unread[: control.start()])
            self.unread = unfinished + self.unread[control.end() :]
            self.status = (control["status"] or "").partition("\n")[0]
        text, start, status = self.unread.partition(STATUS_START)
        self.unread = self.take_lines(text) + start + status

    def take_lines(self, text: str) -> str:
        """Returns what follows the last whole line."""
        *lines, unfinished = text.split("\n")
        for line in lines:
            line = JOB_FILE_PREFIX.sub(r"\1", line)
            if line.startswith("error: "):
                self.last_error = []
            if line.startswith("error: ") or 0 < len(self.last_error) < MAX_ERROR_LINES:
                self.last_error.append(line)
            self.lines.append(line)
        return unfinished

    def draw(self) -> None:
        if time.monotonic() - self.drawn_at < REDRAW_SECONDS:
            return
        self.drawn_at = time.monotonic()
        status = self.status
        if self.stream.isatty():
            status = status[: shutil.get_terminal_size().columns - 1]
        # An error waits for one more drawing, since it is raised instead if the job ends with it.
        is_fresh = bool(self.last_error) and self.last_error is not self.held_error
        self.held_error = self.last_error
        if is_fresh or (not self.lines and status == self.drawn):
            return
        erasure = f"\r{' ' * len(self.drawn)}\r" if self.drawn else ""
        lines, self.lines, self.drawn = self.lines, [], status
        self.stream.write(erasure + "".join(f"{line}\n" for line in lines) + status)
        self.stream.flush()

    def finish(self, has_failed: bool) -> Error | None:
        """Returns the coordinator's error, if it gave one, instead of showing it."""
        self.take(b"\n" if self.unread else b"")
        error = self.last_error if has_failed else []
        del self.lines[max(0, len(self.lines) - len(error)) :]
        self.status, self.drawn_at, self.last_error = "", 0.0, []
        self.draw()
        message, _, hint = "\n".join(error).removeprefix("error: ").partition("\nhint: ")
        return Error(message, hint) if error else None
