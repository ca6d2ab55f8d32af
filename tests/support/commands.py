"""Running the command line inside the test's process, where torch is already imported."""

import ctypes
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from onesdaug.cli.main import main
from tests.support.documents import check_documented

QUICK = ("--noise", 0.25, "--seed", 3)
"""Two steps a view."""
_WITHOUT_TORCH_OR_NETWORK = """
import sys
from importlib.machinery import PathFinder

ABSENT = "torch torchvision diffusers transformers timm spandrel huggingface_hub onnx".split()
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ABSENT else find(name, *rest)

def refuse(event, arguments):
    if event.startswith("socket.") and event != "socket.gethostname":
        raise SystemExit(f"the network was used: {event}")

sys.addaudithook(refuse)
from onesdaug.cli.main import main
main()
"""


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        check_documented(document := json.loads(self.succeeded().out))
        return document

    def failed(self, status, *phrases):
        assert self.status == status, self.err
        assert "Traceback" not in self.err
        assert "Unexpected" not in self.err
        assert self.out == ""
        for phrase in phrases:
            assert phrase in self.err
        return self


def command(*arguments):
    """For another process."""
    return [sys.executable, "-m", "onesdaug", *map(str, arguments)]


def allow_ctrl_c():
    """For `preexec_fn`. A shell's background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def obey_file_modes():
    """For `preexec_fn`. It takes away root's right to write to read-only files."""
    pr_capbset_drop, cap_dac_override = 24, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0) == 0


def run_without_torch_or_network(*arguments, **how):
    given = [sys.executable, "-c", _WITHOUT_TORCH_OR_NETWORK, *map(str, arguments)]
    ended = subprocess.run(given, capture_output=True, text=True, **how)
    return Outcome(ended.returncode, ended.stdout, ended.stderr)


def assert_same_scores(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["label"] in (theirs["label"], "unknown")  # `infer` is closed-set.
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-3)


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())
