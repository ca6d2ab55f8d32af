"""Running the command line inside the test's process, where torch is already imported."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from onesdaug.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        return json.loads(self.succeeded().out)

    def failed(self, status, *phrases):
        assert self.status == status, self.err
        assert "Traceback" not in self.err
        assert "Unexpected" not in self.err
        assert self.out == ""
        for phrase in phrases:
            assert phrase in self.err
        return self


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())
