"""Follow a real RTSP stream whose scene keeps changing, and print the delay and the cost.

    python -m benchmarks.measure_stream BUNDLE [--minutes 30] [--height 1080]

The frames are compressed beforehand, so that the camera takes little of the processor. The scene
shakes, so the encoder runs as often as it can, unless --still is given.
"""

import argparse
import json
import subprocess
import threading
import time
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil
from PIL import Image

from onesdaug.inputs.samples import photos
from tests.support.commands import command, run
from tests.support.videos import rtsp_server

RATE, SCENE_SECONDS, HOLD = 25, 4, 1.0


def write_scenes(folder: Path, height: int, still: bool) -> None:
    """Write a clip that shows each sample photo in turn, and an example of each."""
    size, random = (height * 16 // 9, height), np.random.default_rng(0)
    grain = random.integers(0, 6, (4, height, size[0], 1), np.uint8)
    with av.open(str(folder / "scenes.mp4"), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast", "bf": "0", "g": "50"})
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = *size, 4000 * height
        for path in photos():
            picture = np.asarray(Image.open(path).resize(size)).clip(0, 250)
            (folder / "examples" / path.stem).mkdir(parents=True)
            Image.fromarray(picture).save(folder / "examples" / path.stem / "0.jpg")
            for n in range(RATE * SCENE_SECONDS):
                pixels = np.roll(picture, 0 if still else 3 * (n % 20), 1) + grain[n % 4]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def publish(file: str, url: str, seconds: float, changes: list[float]) -> None:
    """Send the file round and round in real time, and note when each scene starts."""
    with av.open(file) as source, av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        stored = [(bytes(one), one.is_keyframe) for one in source.demux() if one.size]
        started = time.monotonic()
        for n in range(int(RATE * seconds)):
            time.sleep(max(0, started + n / RATE - time.monotonic()))
            packet = av.Packet(stored[n % len(stored)][0])
            packet.stream, packet.time_base = stream, Fraction(1, RATE)
            packet.pts = packet.dts = n
            packet.is_keyframe = stored[n % len(stored)][1]
            if n % (RATE * SCENE_SECONDS) == 0:
                changes.append(time.monotonic())
            out.mux(packet)


def main() -> None:
    """Watch the stream until it ends."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--still", action="store_true")
    given, changes = parser.parse_args(), list[float]()
    delays, memory, work = [], [], []
    with TemporaryDirectory() as scratch:
        write_scenes(folder := Path(scratch), given.height, given.still)
        file, bundle = folder / "scene.zip", ("--bundle", given.bundle)
        run("enroll", folder / "examples", "--out", file, *bundle).succeeded()
        server = rtsp_server(folder, "word")
        place = f"127.0.0.1:{server.port}/camera"
        sending = (str(folder / "scenes.mp4"), f"rtsp://{place}", 60 * given.minutes, changes)
        threading.Thread(target=publish, args=sending, daemon=True).start()
        watch = command("watch", f"rtsp://viewer:word@{place}", file, *bundle)
        with subprocess.Popen(watch, stdout=subprocess.PIPE) as process:
            for line in process.stdout or ():
                if not json.loads(line)["available"]:
                    break
                delays.append(time.monotonic() - changes[-1] - HOLD)
                watcher = psutil.Process(process.pid)
                memory.append(watcher.memory_info().rss >> 20)
                work.append((time.monotonic(), sum(watcher.cpu_times()[:2])))
            process.terminate()
        server.stop()
    print(f"{len(delays)} events for {len(changes)} scenes. The first may be missed.")
    print(f"Beyond the hold: median {np.median(delays[1:]):.2f} s, at most {max(delays[1:]):.2f}.")
    seconds, busy = np.subtract(work[-1], work[1])
    print(f"It kept {busy / seconds:.2f} cores busy.")
    print("MiB, in each sixth of the run:", *(part.max() for part in np.array_split(memory, 6)))


if __name__ == "__main__":
    main()
