"""Runs the coordinator as a child, shows its output, and passes an interrupt on to it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tty

from ._errors import Error, Interrupted
from ._output import JOB_FILE, REDRAW_SECONDS, Output

# If this process dies, as a kernel that is restarted does, the job checkpoints and ends.
LAUNCHER = (
    "import ctypes, os, sys\n"
    f"ctypes.CDLL(None).prctl(1, {int(signal.SIGTERM)})  # PR_SET_PDEATHSIG\n"
    "os.execv(sys.argv[1], sys.argv[1:])"
)
LOADER_FAILED = 127
DEBIAN_PACKAGES = {
    "libcrypto": "libssl-dev",
    "libcurl": "libcurl4-openssl-dev",
    "libjansson": "libjansson-dev",
    "libmicrohttpd": "libmicrohttpd-dev",
    "libpcre2-8": "libpcre2-dev",
    "libutf8proc": "libutf8proc-dev",
    "libxxhash": "libxxhash-dev",
    "libyaml-0": "libyaml-dev",
    "libz": "zlib1g-dev",
    "libzip": "libzip-dev",
    "libzmq": "libzmq3-dev",
}


def find_coordinator() -> str:
    """The one that was installed with this package, whose folder a kernel's PATH may lack."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("baton") or []:
            if file.name == "coordinator" and os.path.exists(file.locate()):
                return str(file.locate())
    found = shutil.which("coordinator")
    if not found:
        raise Error("Baton's programs are not installed", "install the package with pip")
    return found


def check_libraries(program: str) -> None:
    """A wheel may have been built on another host."""
    listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    missing = sorted(set(re.findall(r"(\S+) => not found", listing)))
    if missing:
        packages = (DEBIAN_PACKAGES.get(name.partition(".so")[0], name) for name in missing)
        raise Error(
            f"system libraries are missing: {', '.join(missing)}",
            f"on Debian or Ubuntu, run: sudo apt-get install {' '.join(packages)}; if the wheel "
            "was built on another release, build it again on this one",
        )


def open_channel(is_live: bool) -> tuple[int, int]:
    """The ends to read and to write. The coordinator draws its status only on a terminal."""
    if not is_live:
        return os.pipe()
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    return ours, theirs


def relay(process: subprocess.Popen[bytes], channel: int, output: Output) -> None:
    """Until the process has ended, even if a child of its own keeps the channel open."""
    while True:
        has_ended = process.poll() is not None
        if select.select([channel], [], [], 0 if has_ended else REDRAW_SECONDS)[0]:
            try:
                data = os.read(channel, 1 << 16)
            except OSError:  # how a terminal ends
                data = b""
            if not data:
                break
            output.take(data)
        elif has_ended:
            break
        output.draw()
    process.wait()


def supervise(process: subprocess.Popen[bytes], job: bytes, channel: int, output: Output) -> bool:
    """Returns whether it was interrupted. A second interrupt does not wait for the checkpoint."""
    assert process.stdin
    try:
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(job)
        relay(process, channel, output)
        return False
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        output.lines.append("stopping; interrupt again to stop at once, with no new checkpoint")
        try:
            relay(process, channel, output)
        except KeyboardInterrupt:
            process.kill()
        return True
    finally:
        process.terminate()  # if anything else went wrong here
        os.close(channel)
        process.wait()


def run_coordinator(job: bytes, *options: str) -> None:
    program = find_coordinator()
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")  # where stderr is red
    stream = sys.stdout if in_notebook or options else sys.stderr
    is_live = not options and (in_notebook or stream.isatty())
    channel, theirs = open_channel(is_live)
    try:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", LAUNCHER, program, "--config", JOB_FILE, *options],
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, "TERM": "xterm"} if is_live else None,
            start_new_session=True,  # so that only an interrupt of this call stops it
        )
    finally:
        os.close(theirs)
    output = Output(stream)
    was_interrupted = supervise(process, job, channel, output)
    status = process.returncode
    error = output.finish(has_failed=status > 0)
    if was_interrupted and (not error or status == 128 + signal.SIGINT):
        hint = error.hint if error and error.hint else "the same command goes on"
        raise Interrupted(hint.replace("the same command", "the same call"))
    if status == LOADER_FAILED:
        check_libraries(program)
    if status < 0:
        raise Error(f"the coordinator was killed: {signal.strsignal(-status)}", "call this again")
    if status > 0:
        raise error or Error(f"the coordinator exited with status {status}")
