"""Writing videos, and the programs that stream them and carry events."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import av
import numpy as np
import pytest

from tests.support.pictures import garment
from tests.support.servers import until

SIDE = 96


def scene(*names):
    """Garments side by side."""
    return np.hstack([garment(name, 0, (SIDE, SIDE)) for name in names])


def add_stream(container, shape, rate):
    options = {"crf": "12", "tune": "zerolatency", "g": "5"}
    return container.add_stream("libx264", rate, options, height=shape[0], width=shape[1])


def write_video(path, frames, rate=10, prepare=lambda stream: None, options=None):
    with av.open(str(path), "w", options=options) as container:
        prepare(stream := add_stream(container, frames[0].shape, rate))
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def program(name):
    places = os.pathsep.join([os.environ["PATH"], f"{sys.prefix}/parts/bin", "/usr/sbin"])
    if not (found := shutil.which(name, path=places)):
        assert not os.environ.get("CI"), f"{name} is missing"
        pytest.skip(f"needs {name}, which `scripts/fetch_test_parts.py` installs")
    return found


def ffmpeg(arguments, folder="."):
    """Run the program, which is the tests' oracle, and return its output."""
    given = [program("ffmpeg"), "-v", "error", "-nostdin", "-y", *arguments.split()]
    ended = subprocess.run(given, cwd=folder, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A program on a port of loopback, which can be stopped and started again."""

    def __init__(self, port, *command):
        self.port, self.command = port, command
        self.start()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, cwd=self.command[-1].parent, **quiet)

        def listens():
            assert self.process.poll() is None
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        until(listens)

    def stop(self):
        self.process.kill()
        self.process.wait()


def rtsp_server(folder, password, transport="tcp", more=""):
    port, config = free_port(), folder / "mediamtx.yml"
    off = "".join(f"{name}: no\n" for name in ("rtmp", "hls", "webrtc", "srt"))
    rtp = free_port() & ~1
    config.write_text(
        f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [{transport}]\n{off}{more}"
        f"rtpAddress: 127.0.0.1:{rtp}\nrtcpAddress: 127.0.0.1:{rtp + 1}\npaths:\n  all_others:\n"
        "authInternalUsers:\n- user: any\n  permissions: [{action: publish}]\n"
        f"- user: viewer\n  pass: '{password}'\n  permissions: [{{action: read}}]\n"
    )
    return Server(port, program("mediamtx"), config)


class Camera:
    """Publishes `pixels` in real time, and again whenever the server comes back."""

    def __init__(self, port, pixels, rate=10, transport="tcp"):
        self.pixels, self.sent, self._rate, self._on = pixels, 0, rate, True
        self._url, self._transport = f"rtsp://127.0.0.1:{port}/camera", transport
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        while self._on:
            how = {"format": "rtsp", "options": {"rtsp_transport": self._transport}}
            with suppress(av.FFmpegError), av.open(self._url, "w", **how) as container:
                stream = add_stream(container, self.pixels.shape, self._rate)
                while self._on:
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(self.pixels, "rgb24")))
                    self.sent += 1
                    time.sleep(1 / self._rate)
            time.sleep(0.1)

    def close(self):
        self._on = False
        self._thread.join()
