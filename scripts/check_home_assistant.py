"""Check `watch` against a real Home Assistant, with mosquitto and a camera, all on loopback.

    uv venv --python 3.14 ha && uv pip install --python ha homeassistant==2026.12.2
    .venv/bin/python -m scripts.check_home_assistant ha/bin/hass

The entities must appear, follow a change, set off the manual's automation, and come back after a
restart of each part. Home Assistant installs more packages as it first starts, which takes minutes.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from PIL import Image

from onesdaug.bundle.pocket import unpack_pocket_bundle
from tests.support.commands import command, run
from tests.support.videos import Camera, Server, free_port, program, rtsp_server, scene

MANUAL = Path(__file__).resolve().parent.parent / "docs" / "watching.md"
GARMENTS = {"open": "dress", "closed": "sneaker"}
"""What the camera shows for each state, since the pocket model knows only garments."""


def expect(what: str, condition: Callable[[], object], seconds: float = 90) -> None:
    """Wait until a condition holds, or exit with an error."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError, KeyError, ValueError):
            if condition():
                print(f"ok: {what}", flush=True)
                return
        time.sleep(0.3)
    sys.exit(f"FAILED: {what}\n{Path('hass.log').read_text('utf-8')[-3000:]}")


class HomeAssistant:
    """The program, with a user and the manual's automation, which is given two seconds."""

    def __init__(self, hass: str) -> None:
        self._hass, port = hass, free_port()
        (automation,) = re.findall(r"(?ms)^```yaml\n(.*?)^```", MANUAL.read_text("utf-8"))
        Path("config").mkdir()
        Path("config/configuration.yaml").write_text(
            f"http:\n  server_host: 127.0.0.1\n  server_port: {port}\napi:\nconfig:\n"
            + automation.replace("minutes: 10", "seconds: 2"),
            "utf-8",
        )
        self.url = f"http://127.0.0.1:{port}"
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=120)
        self.start()
        expect("it starts", lambda: self.client.get("/api/onboarding").json(), 900)
        user = {"name": "a", "username": "a", "password": "b", "language": "en"}
        code = self.post("/api/onboarding/users", **user, client_id=f"{self.url}/")["auth_code"]
        grant = {"grant_type": "authorization_code", "code": code, "client_id": f"{self.url}/"}
        token = self.client.post("/auth/token", data=grant).json()["access_token"]
        self.client.headers["Authorization"] = f"Bearer {token}"

    def start(self) -> None:
        """Start the program."""
        with open("hass.log", "ab") as log:
            self._process = subprocess.Popen([self._hass, "-c", "config"], stdout=log, stderr=log)

    def stop(self) -> None:
        """Stop it, so that it saves what it knows."""
        self._process.terminate()
        self._process.wait()

    def post(self, path: str, **body: object) -> Any:
        """Send JSON, and return the reply's."""
        return self.client.post(path, json=body).raise_for_status().json()

    def entity(self, name: str) -> Any:
        """Return an entity's state and attributes."""
        return self.client.get(f"/api/states/{name}").json()

    def connect_to(self, broker: Server) -> None:
        """Add the MQTT integration, as its dialog would."""
        flows = "/api/config/config_entries/flow"
        expect(
            "it is running",
            lambda: self.client.get("/api/config").json()["state"] == "RUNNING",
            600,
        )
        form = self.post(flows, handler="mqtt")
        fields = {f["name"]: _defaults(f) for f in form["data_schema"] if f.get("required")}
        given = fields | {"broker": "127.0.0.1", "port": broker.port}
        reply = self.client.post(f"{flows}/{form['flow_id']}", json=given).json()
        expect(
            f"it takes the broker ({reply.get('errors')})",
            lambda: reply["type"] == "create_entry",
            1,
        )


def _defaults(field: dict[str, Any]) -> object:
    """Return what a form's field holds before anyone changes it."""
    if "schema" in field:
        return {one["name"]: _defaults(one) for one in field["schema"] if one.get("required")}
    options = field.get("selector", {}).get("select", {}).get("options", [False])
    return field.get("default", options[0])


def enrol() -> None:
    """Write `garage.zip`, which has the regions `door` and `gate`."""
    os.environ["ONESDAUG_BUNDLE"] = str(unpack_pocket_bundle(Path("bundle").absolute()).folder)
    for state, garment in GARMENTS.items():
        Path("examples", state).mkdir(parents=True)
        Image.fromarray(scene(garment)).save(f"examples/{state}/0.png")
    rows = "name,left,top,right,bottom\ndoor,0,0,0.5,1\ngate,0.5,0,1,1\n"
    Path("regions.csv").write_text(rows, "utf-8")
    run(*"enroll examples --out garage.zip --views 0 --regions regions.csv".split()).succeeded()


def check(hass: str, stack: ExitStack) -> None:
    """Start every part, and then disturb each in turn."""
    enrol()
    port, config = free_port(), Path("mosquitto.conf").absolute()
    config.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n", "utf-8")
    stack.callback((broker := Server(port, program("mosquitto"), "-c", config)).stop)
    stack.callback((server := rtsp_server(Path.cwd(), "word")).stop)
    stack.callback((camera := Camera(server.port, scene("sneaker", "sneaker"))).close)
    stack.callback((home := HomeAssistant(hass)).stop)
    home.connect_to(broker)
    print("Home Assistant", home.client.get("/api/config").json()["version"])

    def watch() -> subprocess.Popen[bytes]:
        source = f"rtsp://viewer:word@127.0.0.1:{server.port}/camera"
        mqtt = "--mqtt", f"mqtt://127.0.0.1:{port}", "--mqtt-pictures"
        process = subprocess.Popen(
            command("watch", source, "garage.zip", *mqtt), stdout=subprocess.DEVNULL
        )
        stack.callback(process.kill)
        return process

    def states() -> list[str]:
        return [home.entity(f"sensor.garage_{region}")["state"] for region in ("door", "gate")]

    def follows(what: str, door: str) -> None:
        camera.pixels = scene(GARMENTS[door], GARMENTS["closed"])
        expect(what, lambda: states() == [door, "closed"])

    watcher = watch()
    follows("the entities appear", "closed")
    expect(
        "with a confidence",
        lambda: float(home.entity("sensor.garage_door_confidence")["state"]) > 50,
    )
    expect("and a time", lambda: home.entity("sensor.garage_door")["attributes"]["time"])
    picture = "/api/image_proxy/image.garage_door_picture"
    expect("and a picture", lambda: home.client.get(picture).content.startswith(b"\xff\xd8"))
    devices = "{{ integration_entities('mqtt') | map('device_id') | unique | list | count }}"
    expect("on one device", lambda: home.post("/api/template", template=devices) == 1)
    follows("they follow a change", "open")
    automation = "automation.garage_door_left_open"
    expect("the automation runs", lambda: home.entity(automation)["attributes"]["last_triggered"])

    for name, part, door in (("camera", server, "closed"), ("broker", broker, "open")):
        part.stop()
        expect(f"they are unavailable without the {name}", lambda: states() == ["unavailable"] * 2)
        part.start()
        follows(f"and come back with the {name}", door)
    watcher.kill()
    expect("they are unavailable once watch is killed", lambda: states() == ["unavailable"] * 2)
    watch()
    follows("and come back with watch", "closed")
    home.stop()
    home.start()
    follows("they come back after Home Assistant restarts", "closed")
    follows("and still follow a change", "open")


if __name__ == "__main__":
    path = os.path.abspath(sys.argv[1])
    with TemporaryDirectory() as folder, chdir(folder), ExitStack() as running:
        check(path, running)
