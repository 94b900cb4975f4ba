"""Regenerates all of tests/fixtures: runs each script in this folder, or only those named.

    python tests/oracle/regenerate.py [SCRIPT]...

The scripts need torch, transformers, tokenizers, peft and jinja2, and each says what else.
"""

import subprocess
import sys
from pathlib import Path


def main():
    this = Path(__file__).resolve()
    scripts = [path for path in this.parent.glob("*.py") if "__main__" in path.read_text()]
    scripts.remove(this)
    scripts.sort(key=lambda path: (path.stem != "models", path))  # the others read its output
    failed = []
    for script in [this.parent / Path(name).name for name in sys.argv[1:]] or scripts:
        print(script.name, flush=True)
        if subprocess.run([sys.executable, script], cwd=this.parents[2]).returncode != 0:
            failed.append(script.name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
