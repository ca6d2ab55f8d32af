import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.teach.contents import Page
from onesdaug.teach.routes import create_teaching_app
from onesdaug.teach.session import open_session
from tests.support.commands import command
from tests.support.datasets import write_garments
from tests.support.servers import until
from tests.support.videos import free_port, program

expect.set_options(timeout=30_000)


@pytest.fixture
def teach(edge_bundle, tmp_path, monkeypatch):
    """Opens a session in this process, after closing any earlier one, and returns its client."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(edge_bundle.folder))
    monkeypatch.setattr("onesdaug.teach.heap._LISTING_SECONDS", 0.1)
    write_garments(Path("heap"), 6)
    with ExitStack() as stack:

        def start(source="heap", token=None, bundle=edge_bundle, draws=False, **reading):
            stack.close()
            monkeypatch.setattr("onesdaug.teach.sorted_heap._MOST_DRAWN", 120 * draws)
            chain = stack.enter_context(SharedChain(bundle.folder, DeviceOptions()))
            given = Path(source), Path("classes.zip"), chain, Reader(**reading)
            session = stack.enter_context(open_session(*given))
            session.heap.start()
            until(lambda: session.heap.is_finished)
            client = TestClient(create_teaching_app([Page(session)], token), "http://127.0.0.1")
            client.session, client.stack = session, stack
            images = session.now().images
            client.ids = {n.partition("/")[2][:-4]: one.id for one in images for n in one.names}
            return client

        start.stop = stack.close
        yield start


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def page(chromium):
    """A fault in its script, or a request to another host, fails the test."""
    page, faults = chromium.new_page(), []
    page.add_init_script("delete Map.groupBy; delete Object.groupBy")  # Safari 17.3 has neither.
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def process(shipped_bundle, tmp_path, monkeypatch):
    """Starts a command that serves a page, on one port, after killing any earlier one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(shipped_bundle.folder))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    port, running = free_port(), []

    def kill():
        for one in running:
            one.kill()
            one.communicate()
        running.clear()

    def start(*words):
        kill()
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        running.append(one := subprocess.Popen(command(*words, "--port", port), **how))
        said = one.stdout if words[0] == "teach" else one.stderr
        assert any("Open http://127.0.0.1" in line for line in said), one.stderr.read()
        start.out = one.stdout
        return f"http://127.0.0.1:{port}"

    start.kill = kill
    yield start
    kill()
