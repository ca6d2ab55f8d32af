"""Each kind of camera, on loopback, stopped and started again.

The times are a third of real ones, unless ONESDAUG_REAL_PACE is set.
"""

import hashlib
import io
import os
import queue
import ssl
import subprocess
import threading
import time
from base64 import b64encode
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import parse_http_list, parse_keqv_list

import pytest
from PIL import Image

import onesdaug
from onesdaug.errors import InputError
from onesdaug.inputs.video import VideoSource
from onesdaug.watch import feed
from tests.support.servers import until
from tests.support.videos import Camera, free_port, program, rtsp_server, scene

IS_REAL = bool(os.environ.get("ONESDAUG_REAL_PACE"))
STALL, SLOW = (5, 10) if IS_REAL else (1.5, 2)
"""The least silence that is a stall, and the gap of a slow camera."""
PASSWORD = "s3cr#t@w0rd"


@pytest.fixture
def follow(enrol, stack, monkeypatch):
    """Starts to watch an address, and returns a function that waits for the next event."""
    file, bundle = enrol("gate.zip"), stack.enter_context(onesdaug.load_bundle())
    monkeypatch.setenv("WORD", PASSWORD)

    def start(address):
        watch, events = onesdaug.Watch(address, file, bundle=bundle, hold=0.4), queue.Queue()

        def collect():
            try:
                for event in watch:
                    events.put(event)
            except Exception as error:
                events.put(error)

        def following():
            if isinstance(event := events.get(timeout=90), Exception):
                raise event
            assert event.seconds >= following.seconds
            following.seconds = event.seconds
            return event.label

        (thread := threading.Thread(target=collect)).start()
        stack.callback(thread.join)
        stack.callback(watch.stop)
        following.seconds, following.watch = 0, watch
        return following

    return start


def jpeg(name):
    Image.fromarray(scene(name, name)).save(data := io.BytesIO(), "JPEG", quality=95)
    return data.getvalue()


class Web:
    """A web server that can be stopped and started again. It serves files, or calls `reply`."""

    def __init__(self, stack, reply=SimpleHTTPRequestHandler.do_GET, certificate=None):
        def get(request):
            with suppress(OSError):
                reply(request)

        methods = {"do_GET": get, "log_message": lambda *_: None}
        self._handler = type("Handler", (SimpleHTTPRequestHandler,), methods)
        self.port, self._certificate = free_port(), certificate
        self.start()
        stack.callback(self.stop)

    def start(self):
        server = self._server = ThreadingHTTPServer(("127.0.0.1", self.port), self._handler)
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(f"{self._certificate}.pem", f"{self._certificate}.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


def begin(request, status=200, **headers):
    request.send_response(status)
    for name, value in headers.items():
        request.send_header(name.replace("_", "-"), value)
    request.end_headers()


def encoder(stack, name, output, **how):
    """ffmpeg, showing one garment in real time."""
    Path(f"{name}.jpg").write_bytes(jpeg(name))
    given = f"-v error -nostdin -re -loop 1 -r 10 -i {name}.jpg {output}".split()
    process = stack.enter_context(subprocess.Popen([program("ffmpeg"), *given], **how))
    stack.callback(process.kill)
    return process


def is_authorised(header, scheme):
    if scheme != "Digest":
        return not scheme or header == f"Basic {b64encode(f'me:{PASSWORD}'.encode()).decode()}"
    if not header.startswith("Digest "):
        return False

    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    given = parse_keqv_list(parse_http_list(header.removeprefix("Digest ")))
    middle = ("once", given["nc"], given["cnonce"], "auth")
    return given["response"] == md5(md5("me", "cam", PASSWORD), *middle, md5("GET", given["uri"]))


@pytest.mark.parametrize(
    ("scheme", "path"), [("", "snap.jpg"), ("Basic", "image.jpg"), ("Digest", "snap.cgi?ch=1")]
)
def test_a_snapshot_url_is_polled(scheme, path, follow, stack):
    shown, replies = ["dress"], []

    def reply(request):
        if not is_authorised(request.headers.get("Authorization", ""), scheme):
            begin(request, 401, WWW_Authenticate=f'{scheme} realm="cam", nonce="once", qop="auth"')
            return
        replies.append(data := jpeg(shown[0]))
        # Some cameras state no length, and a busy one refuses now and then.
        length = {"Content_Length": len(data)} if scheme else {}
        begin(request, 503 if len(replies) == 3 else 200, **length)
        request.wfile.write(data)

    web = Web(stack, reply)
    following = follow(f"http://me:${{WORD}}@127.0.0.1:{web.port}/{path}")
    assert following() == "dress"
    shown[0] = "sneaker"
    assert following() == "sneaker"
    if scheme == "Digest":
        web.stop()
        assert following() == "unavailable"
        shown[0] = "dress"
        web.start()
        assert following() == "dress"


def test_slow_hls_is_no_outage_until_it_stops(follow, stack, monkeypatch):
    monkeypatch.setattr(feed, "SECONDS_TO_STALL", STALL)
    hls = f"-tune zerolatency -g {10 * SLOW} -hls_time {SLOW} -hls_flags temp_file live.m3u8"
    web, camera = Web(stack), encoder(stack, "dress", hls)
    until(Path("live.m3u8").exists)
    following = follow(f"http://127.0.0.1:{web.port}/live.m3u8")
    assert following() == "dress"
    until(lambda: following.watch.frames > 10 * SLOW)
    camera.kill()  # Its last segment is still there, and must not pass for a live one.
    assert following() == "unavailable"
    encoder(stack, "sneaker", hls)
    assert following() == "sneaker"


def test_a_slow_mjpeg_stream_is_no_outage_and_each_frame_is_a_state(follow, stack, monkeypatch):
    monkeypatch.setattr(feed, "SECONDS_TO_STALL", STALL)
    names = ["dress", "sneaker", "dress"]

    def reply(request):
        begin(request, Content_Type="multipart/x-mixed-replace; boundary=frame")
        for data in map(jpeg, names):
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(data)}\r\n\r\n"
            request.wfile.write(head.encode() + data + b"\r\n")
            time.sleep(SLOW)

    following = follow(f"http://127.0.0.1:{Web(stack, reply).port}/stream")
    assert [following() for _ in names] == names


@pytest.mark.parametrize("flags", ["frag_keyframe", "frag_keyframe+empty_moov+default_base_moof"])
def test_fragmented_mp4_that_drops_is_tried_again(flags, follow, stack):
    shown, cameras = ["dress"], []

    def reply(request):
        output = f"-tune zerolatency -g 11 -movflags {flags} -f mp4 -"
        cameras.append(camera := encoder(stack, shown[0], output, stdout=subprocess.PIPE))
        begin(request, Content_Type="video/mp4")
        while data := camera.stdout.read1():
            request.wfile.write(data)

    following = follow(f"http://127.0.0.1:{Web(stack, reply).port}/stream.mp4")
    assert following() == "dress"
    shown[0] = "sneaker"
    cameras[0].kill()
    assert [following(), following()] == ["unavailable", "sneaker"]


def start_rtsp(stack, folder, transport, more=""):
    server = rtsp_server(folder, PASSWORD, transport, more)
    stack.callback(server.stop)
    camera = Camera(server.port, scene("dress", "dress"), transport=transport)
    stack.callback(camera.close)
    until(lambda: camera.sent > 2)
    return server, camera


def test_rtsp_that_has_only_udp_is_followed(follow, stack, tmp_path):
    server, camera = start_rtsp(stack, tmp_path, "udp")
    following = follow(f"rtsp://viewer:${{WORD}}@127.0.0.1:{server.port}/camera")
    assert following() == "dress"
    server.stop()
    assert following() == "unavailable"
    camera.pixels = scene("sneaker", "sneaker")
    server.start()
    assert following() == "sneaker"


def test_the_stream_that_the_manual_gives_for_a_pi_is_followed(follow, stack):
    """rpicam-vid sends JPEG pictures end to end, in the largest datagrams."""
    address = f"udp://127.0.0.1:{free_port()}"
    encoder(stack, "sneaker", f"-s 1280x640 -q:v 2 -f mjpeg {address}?pkt_size=65507")
    assert follow(f"{address}?localaddr=127.0.0.1")() == "sneaker"


def certify(name, subject="/CN=unifi.local -addext subjectAltName=DNS:unifi.local"):
    make = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj {subject}"
    make += f" -keyout {name}.key -out {name}.pem"
    subprocess.run([program("openssl"), *make.split()], check=True, capture_output=True)
    return name


@pytest.mark.parametrize("kind", ["rtsps", "snapshot", "hls"])
def test_a_certificate_for_another_name_is_trusted_only_if_it_is_the_one_given(
    kind, follow, stack, tmp_path, monkeypatch
):
    certify("camera")
    if kind == "rtsps":
        port = free_port()
        more = f"rtspEncryption: optional\nrtspsAddress: 127.0.0.1:{port}\n"
        start_rtsp(
            stack, tmp_path, "tcp", f"{more}rtspServerKey: camera.key\nrtspServerCert: camera.pem\n"
        )
        url = f"rtsps://viewer:${{WORD}}@127.0.0.1:{port}/camera"
    else:
        encoder(stack, "dress", "-tune zerolatency -g 10 -hls_time 1 live.m3u8")
        until(Path(file := "live.m3u8" if kind == "hls" else "dress.jpg").exists)
        url = f"https://127.0.0.1:{Web(stack, certificate='camera').port}/{file}"
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    for trusted in (certify("namesake"), "camera"):
        refused = pytest.raises(InputError, match=r"certificate of .* is not trusted")
        with refused, VideoSource(url).opened():
            pass
        monkeypatch.setenv("SSL_CERT_FILE", f"{trusted}.pem")
    following = follow(url)
    assert following() == "dress"
    if kind == "hls":  # The playlist is read again, and gives further segments.
        until(lambda: following.watch.frames > 10)


def stall_after(gaps):
    usual, now = feed.Pace(), 0.0
    for waited in gaps:
        usual.note(now := now + waited, waited, waited, 0.0)
    return usual.stall_seconds


def test_a_stall_is_judged_by_the_usual_gaps_and_not_by_one_outage():
    steady = [0.04] * 1000
    assert stall_after([]) == 30
    assert stall_after(steady) == stall_after([*steady, 20, 0.04]) == 5
    assert stall_after([7] * 10) == 21
    assert stall_after([*[0.01] * 250, 8] * 10) == 24
