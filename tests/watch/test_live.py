"""A real RTSP server and a real broker on loopback, each of which goes away and comes back."""

import getpass
import io
import json
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client
from PIL import Image

import onesdaug
from onesdaug.watch import feed, mqtt
from tests.support.commands import command, run
from tests.support.servers import until
from tests.support.videos import Camera, Server, free_port, program, rtsp_server, scene, write_video

PASSWORD = "s3cr#t@w0rd"
ODD = "shoe/+/#"


@pytest.fixture
def stream(stack, tmp_path, monkeypatch):
    server = rtsp_server(tmp_path, PASSWORD)
    stack.callback(server.stop)
    camera = Camera(server.port, scene("dress", "dress"))
    stack.callback(camera.close)
    until(lambda: camera.sent > 2)
    monkeypatch.setenv("WORD", PASSWORD)
    return server, camera, f"rtsp://viewer:${{WORD}}@127.0.0.1:{server.port}/camera"


def start_broker(stack, folder, more=""):
    port, config, words = free_port(), folder / "mosquitto.conf", folder / "words"
    subprocess.run([program("mosquitto_passwd"), "-c", "-b", words, "me", PASSWORD], check=True)
    config.write_text(
        f"user {getpass.getuser()}\npassword_file {words}\nlistener {port} 127.0.0.1\n{more}"
    )
    server = Server(port, program("mosquitto"), "-c", config)
    stack.callback(server.stop)
    return server


def subscribe(stack, broker):
    """The last payload of each topic, which starts with those that are retained."""
    seen, client = {}, Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda *a: seen.update({a[2].topic: a[2].payload.decode(errors="replace")})
    client.username_pw_set("me", PASSWORD)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("#")
    client.loop_start()
    stack.callback(client.disconnect)
    return seen


def start_watch(stack, *arguments):
    process = subprocess.Popen(
        command("watch", *arguments, "--hold", 0.4),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    stack.callback(process.kill)
    return process


def test_the_right_state_follows_a_restart_of_the_camera_and_of_the_broker(
    enrol, stream, stack, tmp_path
):
    (server, camera, url), broker = stream, start_broker(stack, tmp_path)
    file = enrol("gate.zip", dress="dress", **{ODD: "sneaker"})
    process = start_watch(
        stack, url, file, "--mqtt", f"mqtt://me:${{WORD}}@127.0.0.1:{broker.port}"
    )
    seen = subscribe(stack, broker)

    def shows(state, availability):
        until(
            lambda: (
                [seen.get(f"onesdaug/gate/{n}") for n in ("state", "availability")]
                == [state, availability]
            )
        )

    shows("dress", "online")
    server.stop()
    shows("dress", "offline")
    camera.pixels = scene("sneaker", "sneaker")
    server.start()
    shows(ODD, "online")

    broker.stop()
    camera.pixels = scene("dress", "dress")
    labels = [json.loads(process.stdout.readline())["label"] for _ in range(4)]
    assert labels == ["dress", "unavailable", ODD, "dress"]
    broker.start()
    seen = subscribe(stack, broker)
    shows("dress", "online")
    config = json.loads(seen["homeassistant/sensor/onesdaug_gate/config"])
    assert seen[config["state_topic"]] == "dress"
    assert [seen[one["topic"]] for one in config["availability"]] == ["online"]
    assert json.loads(seen[config["json_attributes_topic"]])["label"] == "dress"

    process.terminate()
    said = "".join(process.communicate(timeout=20))
    assert process.returncode == 0, said
    shows("dress", "offline")
    assert "is unavailable" in said
    assert "s3cr" not in said + json.dumps(seen)


def test_a_killed_watch_leaves_its_will(enrol, stream, stack, tmp_path):
    broker = start_broker(stack, tmp_path)
    url = f"mqtt://me:${{WORD}}@127.0.0.1:{broker.port}/home/yard"
    process = start_watch(stack, stream[2], enrol("gate.zip"), "--mqtt", url)
    seen = subscribe(stack, broker)
    until(lambda: seen.get("home/yard/gate/availability") == "online")
    process.kill()
    until(lambda: seen["home/yard/gate/availability"] == "offline")


def test_a_stalled_stream_is_unavailable_and_then_starts_afresh(enrol, stream, monkeypatch):
    server, _, url = stream
    monkeypatch.setattr(feed, "SECONDS_TO_STALL", 1.5)
    with onesdaug.load_bundle() as bundle:
        watch = onesdaug.Watch(url, enrol("gate.zip"), bundle=bundle, hold=0.4)
        events = iter(watch)
        assert next(events).label == "dress"
        os.kill(server.process.pid, signal.SIGSTOP)
        assert not next(events).available
        os.kill(server.process.pid, signal.SIGCONT)
        assert next(events).label == "dress"
        threading.Timer(0.1, watch.stop).start()
        assert list(events) == []


def test_http_gives_a_live_camera_or_a_whole_recording(enrol, stack):
    frames = [scene("dress", "dress")] * 20 + [scene("sneaker", "sneaker")] * 20
    video = write_video("day.mp4", frames, options={"movflags": "faststart"})
    Image.fromarray(frames[-1]).save(jpeg := io.BytesIO(), "JPEG")

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/live":
                super().do_GET()
                return
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            part = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            with suppress(OSError):
                while self.wfile.write(part.encode() + jpeg.getvalue() + b"\r\n"):
                    time.sleep(0.05)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)
    url, file = f"http://127.0.0.1:{server.server_port}", enrol("gate.zip")
    assert (
        run("watch", f"{url}/{video}", file, "--json").json()
        == run("watch", video, file, "--json").json()
    )
    with onesdaug.load_bundle() as bundle:
        assert next(iter(onesdaug.Watch(f"{url}/live", file, bundle=bundle))).label == "sneaker"


def test_a_wrong_password_or_a_closed_port_is_an_error_that_hides_it(
    enrol, stream, stack, tmp_path
):
    file, broker = enrol("gate.zip"), start_broker(stack, tmp_path)
    for port in (stream[0].port, free_port()):
        said = run("watch", f"rtsp://viewer:wrong-word@127.0.0.1:{port}/camera", file)
        assert "wrong-word" not in said.failed(2, f"Cannot read rtsp://127.0.0.1:{port}").err
    for port in (broker.port, free_port()):
        said = run("watch", stream[2], file, "--mqtt", f"mqtt://me:wrong-word@127.0.0.1:{port}")
        assert "wrong-word" not in said.failed(2, f"the broker mqtt://127.0.0.1:{port}").err


def test_tls_needs_a_certificate_that_is_trusted(enrol, stack, tmp_path, monkeypatch):
    file, video = enrol("gate.zip"), write_video("day.mp4", [scene("dress", "dress")] * 5)
    make = "req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=broker"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *make.split()], check=True, capture_output=True)
    port = free_port()
    tls = f"listener {port} 127.0.0.1\ncertfile {tmp_path / 'cert'}\nkeyfile {tmp_path / 'key'}\n"
    broker = start_broker(stack, tmp_path, tls)
    monkeypatch.setenv("WORD", PASSWORD)
    given = ("watch", video, file, "--mqtt", f"mqtts://me:${{WORD}}@127.0.0.1:{port}")
    run(*given).failed(2, "certificate")
    monkeypatch.setenv("SSL_CERT_FILE", str(Path("cert").absolute()))
    run(*given).succeeded()
    seen = subscribe(stack, broker)
    until(lambda: seen.get("onesdaug/gate/state") == "dress")


def test_a_second_watcher_of_one_name_is_refused_and_the_first_is_undisturbed(
    enrol, stack, tmp_path, monkeypatch, heard
):
    broker, file = start_broker(stack, tmp_path), enrol("gate.zip")
    monkeypatch.setenv("WORD", PASSWORD)
    url = f"mqtt://me:${{WORD}}@127.0.0.1:{broker.port}"
    video, seen = write_video("day.mp4", [scene("dress", "dress")] * 5), subscribe(stack, broker)
    first = stack.enter_context(onesdaug.load_bundle())
    watcher = onesdaug.Watch(video, enrol("a/gate.zip", unavailable="dress"), bundle=first)._watcher
    with mqtt.publishing(mqtt.Broker.at(url), watcher):
        assert [event.label for event in watcher] == ["unavailable"]
        run("watch", video, file, "--mqtt", url).failed(2, "Another watcher", "'gate'", "prefix")
        # A class of that name must not look like an outage.
        assert seen["onesdaug/gate/state"] == "unavailable (class)"
        assert seen["onesdaug/gate/availability"] == "online"
        assert not any("is unavailable" in message for message in heard.warnings)
    run("watch", video, file, "--mqtt", url).succeeded()


@pytest.mark.parametrize(
    ("allowed", "status", "phrase"),
    [
        ("other/#", 2, "denies the topic onesdaug/gate/availability"),
        ("onesdaug/gate/availability", 2, "denies the topic onesdaug/gate/"),
        ("onesdaug/#", 0, "Home Assistant will not find the sensor"),
    ],
)
def test_a_topic_that_the_broker_denies_is_named(
    allowed, status, phrase, enrol, stack, tmp_path, monkeypatch
):
    Path("acl").write_text(f"user me\ntopic {allowed}\n")
    broker = start_broker(stack, tmp_path, f"acl_file {tmp_path / 'acl'}\n")
    monkeypatch.setenv("WORD", PASSWORD)
    monkeypatch.setattr(mqtt, "_ROLL_CALL_SECONDS", 0.1)
    video = write_video("day.mp4", [scene("dress", "dress")] * 5)
    url = f"mqtt://me:${{WORD}}@127.0.0.1:{broker.port}"
    ended = run("watch", video, enrol("gate.zip"), "--mqtt", url)
    assert (ended.status, phrase in ended.err) == (status, True), ended.err


def test_a_broker_without_mqtt_5_gets_the_states(enrol, stack, monkeypatch):
    received = []

    class OldBroker(StreamRequestHandler):
        def handle(self):
            first = self.request.recv(4096)
            is_new = first[first.index(b"MQTT") + 4] == 5
            self.request.sendall(b"\x20\x02\x00" + bytes([is_new]))
            while not is_new and (data := self.request.recv(4096)):
                received.append(data)

    server = stack.enter_context(ThreadingTCPServer(("127.0.0.1", 0), OldBroker))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    stack.callback(server.shutdown)
    monkeypatch.setattr(mqtt, "_ROLL_CALL_SECONDS", 0)
    monkeypatch.setattr(mqtt, "_SECONDS_TO_ACKNOWLEDGE", 0.01)
    video = write_video("day.mp4", [scene("dress", "dress")] * 5)
    url = f"mqtt://127.0.0.1:{server.server_address[1]}"
    run("watch", video, enrol("gate.zip"), "--mqtt", url).succeeded()
    until(lambda: re.search(b"onesdaug/gate/state..dress", b"".join(received), re.DOTALL))


@pytest.mark.parametrize("pictures", [False, True])
def test_regions_share_a_connection_and_a_device(enrol, stack, tmp_path, monkeypatch, pictures):
    log = tmp_path / "broker.log"
    broker = start_broker(stack, tmp_path, f"log_dest file {log}\n")
    monkeypatch.setenv("WORD", PASSWORD)
    monkeypatch.setattr(mqtt, "_ROLL_CALL_SECONDS", 0.1)
    Path("regions.csv").write_text("name,left,top,right,bottom\nL,0,0,0.5,1\na/#,0.5,0,1,1\n")
    video = write_video("day.mp4", [scene("dress", "sneaker")] * 5)
    given = ("--regions", "regions.csv", "--mqtt", f"mqtt://me:${{WORD}}@127.0.0.1:{broker.port}")
    run("watch", video, enrol("lot.zip"), *given, *["--mqtt-pictures"] * pictures).succeeded()
    assert log.read_text().count("New client connected") == 2  # The other is the roll call.
    seen = subscribe(stack, broker)
    until(lambda: len(seen) == 11 + 4 * pictures)
    configs = {c["name"]: c for t in seen if t.endswith("/config") for c in [json.loads(seen[t])]}
    assert {str(config["device"]) for config in configs.values()} == {str(configs["L"]["device"])}
    assert configs["L"]["state_topic"] == "onesdaug/lot/L/state"
    assert [seen[configs[name]["state_topic"]] for name in ("L", "a/#")] == ["dress", "sneaker"]
    assert json.loads(seen[configs["L confidence"]["state_topic"]])["region"] == "L"
    assert [seen[one["topic"]] for one in configs["L"]["availability"]] == ["offline", "online"]
    assert any("JFIF" in payload for payload in seen.values()) == pictures

    # A region that goes between two runs leaves no state behind, and nor does a picture.
    Path("regions.csv").write_text("name,left,top,right,bottom\nL,0,0,0.5,1\n")
    run("watch", video, "lot.zip", *given).succeeded()
    until(lambda: len([payload for payload in seen.values() if payload]) == 6 + 1)  # Roll call.
