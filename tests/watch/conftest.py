import pytest
from PIL import Image

from tests.support.commands import run
from tests.support.videos import scene


@pytest.fixture
def enrol(shipped_bundle, tmp_path, monkeypatch):
    """Writes an enrolment for one half of a scene of two garments."""
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(shipped_bundle.folder))
    monkeypatch.chdir(tmp_path)

    def write(file, half=0, **classes):
        for label, name in (classes or {"dress": "dress", "sneaker": "sneaker"}).items():
            Image.fromarray(scene(name, name)).save("example.png")
            region = ("--region", half / 2, 0, (half + 1) / 2, 1)
            run(
                "enroll", "example.png", "--label", label, "--out", file, "--views", 0, *region
            ).succeeded()
        return file

    return write
