"""`onesdaug serve` in a process of its own, on loopback."""

import re
import subprocess
import time
from contextlib import contextmanager

from tests.support.commands import allow_ctrl_c, command


@contextmanager
def serving(*arguments, start=None, before=allow_ctrl_c):
    """The process, with what it `said` as it started, and a client for it."""
    import httpx  # Here, so that the tests of videos run without it.

    given = command("serve", *arguments, "--port", 0)
    if start:
        given[1:3] = ["-c", f"{start}\nfrom onesdaug.cli.main import main\nmain()"]
    with subprocess.Popen(given, stderr=subprocess.PIPE, text=True, preexec_fn=before) as process:
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                    break
            else:
                raise AssertionError("".join(said))
            process.said = "".join(said)
            # httpx closes its surplus idle connections, which another thread may just have taken.
            kept = httpx.Limits(max_connections=100, max_keepalive_connections=100)
            with httpx.Client(base_url=url[0], timeout=120, trust_env=False, limits=kept) as client:
                yield process, client
        finally:
            process.kill()


def uploads(*paths):
    return [("images", (path.name, path.read_bytes())) for path in paths]


def refused(reply, status, phrase):
    assert reply.status_code == status, reply.text
    assert phrase in reply.json()["detail"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
