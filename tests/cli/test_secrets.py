"""No message repeats the credentials in an address. No test here connects to anything."""

import pytest

from onesdaug import Classifier, InputError, load_bundle
from onesdaug.errors import without_secrets
from tests.support.commands import run


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://cam:554/..."),
        ("rtsp:/admin:hun@ter/2@cam", "rtsp:/cam"),
        ("rtsp:/admin:12/hunter#2@cam", "rtsp:/cam"),
        ("rtsp:/admin:hun?ter2@cam", "rtsp:/..."),
        (r"rtsp:\admin:hun ter2@cam\1", r"rtsp:\cam\..."),
        ("/home/me/RTSP:/hunter2@cam", "/home/me/RTSP:/cam"),
        ("rtsps://cam:7441/hunter2?enableSrtp", "rtsps://cam:7441/..."),
        ("http:/cam/user=admin_password=hunter2", "http:/cam/..."),
        ("http://cam/snap.cgi?u=admin&p=hunter2", "http://cam/snap.cgi?u=..."),
        ("http://cam/snap.cgi?p=hun@ter2", "http://..."),
        ("cam/s?password=hunter2", "cam/s?password=..."),
        ("cam/user=admin_password=hunter2", "cam/user=admin_password=..."),
        ("admin:hunter2@cam/s", "cam/s"),
        ("mqtt://USER:PASSWORD@HOST:PORT/PREFIX", None),
        ("http://127.0.0.1:8000/docs for icon@2x.png", None),
        (r"C:\photos\me@home.png", None),
        ("owner/model@main", None),
    ],
)
def test_an_address_keeps_its_host_and_loses_its_secrets(given, shown):
    for sentence in ("Cannot read {}: it is missing.", "No such file: '{}'", "{} is gone"):
        expected = sentence.format(shown or given)
        assert without_secrets(sentence.format(given)) == without_secrets(expected) == expected


@pytest.mark.parametrize(
    "line",
    [
        "classify FILE URL",
        "classify FILE PHOTOS URL --skip-unreadable --json",
        "classify URL PHOTOS",
        "classify FILE PHOTOS --top URL",
        "enroll URL --out new.zip",
        "enroll URL --label cat --out new.zip",
        "teach URL --out new.zip --port 0",
        "watch URL FILE",
        "eval URL",
        "infer URL URL",
        "URL",
    ],
)
def test_no_command_prints_a_password(cpu_bundle, enrolled, queries, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    for url in ("nothing://admin:hunter2@127.0.0.1/s", "missing/s?password=hunter2"):
        places = {"FILE": enrolled, "PHOTOS": queries / "0.png", "URL": url}
        words = [places.get(word, word) for word in line.split()]
        outcome = run(*words, "--bundle", cpu_bundle.folder)
        assert outcome.status == 2
        assert "hunter2" not in outcome.out + outcome.err


def test_nor_does_a_traceback_or_an_error_in_python(cpu_bundle, enrolled, monkeypatch):
    url = "nothing://admin:hunter2@127.0.0.1/s"
    monkeypatch.setenv("ONESDAUG_DEBUG", "1")
    shown = run("classify", url, ".", "--bundle", cpu_bundle.folder).status
    assert ("Traceback" in shown, "hunter2" in shown) == (True, False)
    with load_bundle(cpu_bundle.folder) as bundle, pytest.raises(InputError) as raised:
        Classifier.load(enrolled, bundle).predict([url])
    assert "image nothing://127.0.0.1/...:" in str(raised.value)
