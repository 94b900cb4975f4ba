"""Runs cells in a Jupyter kernel of this Python, and prints what came of each, as JSON.

Standard input is a list of {"code"}, with "interrupt_at" for the text after which to interrupt.
"""

import json
import sys

from jupyter_client.manager import start_new_kernel


def run_cell(manager, client, code, interrupt_at=None):
    result = {"stdout": "", "stderr": "", "error": None}

    def take(message):
        nonlocal interrupt_at
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            result[content["name"]] += content["text"]
        elif kind == "error":
            result["error"] = "\n".join(content["traceback"])
        if interrupt_at and interrupt_at in result["stdout"]:
            interrupt_at = None
            manager.interrupt_kernel()

    client.execute_interactive(code, output_hook=take, timeout=300, stop_on_error=False)
    return result


manager, client = start_new_kernel(startup_timeout=300)
try:
    print(json.dumps([run_cell(manager, client, **cell) for cell in json.load(sys.stdin)]))
finally:
    client.stop_channels()
    manager.shutdown_kernel()
