"""Install onesdaug into .venv, then run its demo or its tests. It needs only Python, on any system.

python scripts/run.py setup EXTRA
python scripts/run.py demo [ARGUMENT ...]    # they go to `onesdaug demo`
python scripts/run.py test [ARGUMENT ...]    # they go to pytest; with none, all tests run
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def setup(extra: str) -> None:
    """Make the environment and install the extra, unless that was done for this pyproject.toml."""
    stamp, wanted = ENVIRONMENT / f"installed-{extra}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing onesdaug[{extra}] into .venv.", file=sys.stderr)
    install = ["-m", "pip", "install", "--quiet", "--editable", f".[{extra}]"]
    if status := subprocess.call([PROGRAMS / "python", *install], cwd=ROOT):
        sys.exit(status)
    stamp.write_bytes(wanted)


def main(arguments: Sequence[str]) -> int:
    """Run `setup`, `demo` or `test`, and return the exit status."""
    match arguments:
        case ["setup", extra]:
            setup(extra)
            return 0
        case ["demo", *given]:
            setup("demo")
            return subprocess.call([PROGRAMS / "onesdaug", "demo", *given])
        case ["test", *given]:
            setup("dev")
            given = given or ["--numprocesses", "2", "--dist", "worksteal"]
            return subprocess.call([PROGRAMS / "pytest", *given], cwd=ROOT)
    print(__doc__, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
