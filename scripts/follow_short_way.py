"""Type the README's short way in an empty folder, and check its answers.

    python scripts/follow_short_way.py

The photos are those of `examples`, and the video is made from them. `check_installs.py` runs this
in a new environment, so it uses only what the short way installs.
"""

from __future__ import annotations

import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
CLASSES = ["banana", "carrots", "pineapple"]


def readme_commands() -> dict[str, list[str]]:
    """Return the `onesdaug` commands of the short way, by name, for this environment."""
    section = (ROOT / "README.md").read_text("utf-8").partition("## The short way")[2]
    lines = re.findall(r"(?m)^onesdaug (.*)", section.partition("\n## ")[0])
    program = str(Path(sys.executable).with_name("onesdaug"))
    return {words[0]: [program, *words] for words in map(shlex.split, lines)}


def write_inputs() -> None:
    """Write the heap of photos, and a video that shows each class for three seconds."""
    Path("photos").mkdir()
    for photo in ROOT.glob("examples/*/*.jpg"):
        shutil.copy(photo, f"photos/{photo.parent.name}_{photo.name}")
    with av.open("camera.mp4", "w") as video:
        stream = video.add_stream("libx264", 5, width=320, height=320)
        for name in CLASSES:
            picture = Image.open(f"photos/{name}_3.jpg").resize((320, 320))
            for _ in range(15):
                video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())


def teach(command: list[str]) -> None:
    """Label one photo of each class, as the page would."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            url = server.stdout.readline().split()[1]

            def ask(route: str, body: object = None) -> Any:
                data, kind = json.dumps(body).encode() if body else None, "application/json"
                request = urllib.request.Request(url + route, data, {"Content-Type": kind})
                return json.load(opener.open(request, timeout=60))

            while not ask("/state")["reading"]["finished"]:
                time.sleep(0.1)
            shown = ask("/images?view=all")["images"]
            for name in CLASSES:
                first = next(image for image in shown if image["name"].startswith(name))
                action = {"id": name, "tab": "script", "kind": "label", "name": name}
                ask("/change", action | {"targets": [{"id": first["id"]}]})
        finally:
            server.terminate()


def expect(what: str, found: object, expected: object) -> None:
    """Exit with an error unless a result is the expected one."""
    if found != expected:
        sys.exit(f"{what} gave {found}, where {expected} is right.")


def main() -> None:
    """Export, teach, sort and watch."""
    commands = readme_commands()
    expect("The README", list(commands), ["export", "teach", "classify", "watch"])
    write_inputs()
    subprocess.run(commands["export"], check=True)
    teach(commands["teach"])
    subprocess.run(commands["classify"], check=True)
    folders = {photo.name: photo.parent.name for photo in Path("sorted").glob("*/*.jpg")}
    expect("classify", folders, {f"{name}_{n}.jpg": name for name in CLASSES for n in (1, 2, 3)})
    events = subprocess.check_output(commands["watch"]).splitlines()
    states = [(event["seconds"], event["label"]) for event in map(json.loads, events)]
    expect("watch", states, list(zip((0, 3, 6), CLASSES, strict=True)))


if __name__ == "__main__":
    with TemporaryDirectory() as folder, chdir(folder):
        main()
