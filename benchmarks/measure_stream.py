"""Follow 24 regions of a real 1080p RTSP stream that never stands still, and print the cost.

    python -m benchmarks.measure_stream PARKING BUNDLE [--minutes 30] [--page] [--clip FILE]

Each region shakes, and changes between a car and an empty space of the second day every 40 seconds.
The stream repeats after 160 seconds. It is compressed beforehand, and kept in --clip, so that the
camera takes little of the processor. The first minute is for learning, and is not counted. With
--page, Chromium shows the page throughout, on the same cores.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from benchmarks.measure_regions import enrol, space_of, tile_of, tiled, write_video
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from tests.support.commands import command
from tests.support.videos import free_port, program, rtsp_server

RATE, REGIONS, STATE_SECONDS, STATES, HOLD, LEARNING = 25, 24, 40, 4, 1.0, 60
LABELS = ("car", "empty")


def phase_of(region: int, seconds: float) -> tuple[int, float]:
    """Return the number of a region's state at a time, and how long it has lasted."""
    number, lasted = divmod(seconds + region * STATE_SECONDS / REGIONS, STATE_SECONDS)
    return (int(number) + region) % STATES, lasted


def frames(parking: Path) -> Iterator[np.ndarray]:
    """Yield one round of the stream. Each region shows crops of one space that has both states."""
    random = np.random.default_rng(0)
    crops = [sorted((parking / "day-2" / label).iterdir()) for label in LABELS]
    spaces = sorted({*map(space_of, crops[0])} & {*map(space_of, crops[1])})
    tiles = []
    for region in range(REGIONS):
        own = [[c for c in one if space_of(c) == spaces[region % len(spaces)]] for one in crops]
        chosen = (own[n % 2][random.integers(len(own[n % 2]))] for n in range(STATES))
        tiles.append([tile_of(crop) for crop in chosen])
    for n in range(RATE * STATE_SECONDS * STATES):
        picture = tiled([own[phase_of(region, n / RATE)[0]] for region, own in enumerate(tiles)])
        yield np.roll(picture, (round(6 * np.sin(n / 3)), round(6 * np.cos(n / 4))), (0, 1))


def publish(file: Path, url: str, started: float, seconds: float) -> None:
    """Send the file round and round in real time."""
    with av.open(file) as source, av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        stored = [(bytes(one), one.is_keyframe) for one in source.demux() if one.size]
        for n in range(int(RATE * seconds)):
            time.sleep(max(0, started + n / RATE - time.monotonic()))
            packet = av.Packet(stored[n % len(stored)][0])
            packet.stream, packet.time_base = stream, Fraction(1, RATE)
            packet.pts = packet.dts = n
            packet.is_keyframe = stored[n % len(stored)][1]
            out.mux(packet)


def look_at(url: str, until: float, ages: list[float]) -> None:
    """Keep the page open, and note each second how old the frame on it is."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(url)
        while time.monotonic() < until:
            time.sleep(1.03)
            if taken := page.get_attribute("#live img", "data-taken"):
                ages.append(time.time() - float(taken))


def small_network_seconds(bundle: Path) -> float:
    """Return the processor's time for the small network alone, on one region of one frame."""
    with SharedChain(bundle, DeviceOptions()) as shared, shared.locked() as chain:
        pictures = np.zeros((REGIONS, *[chain.bundle.small_side or 0] * 2, 3), np.uint8)
        chain.small_features(pictures)
        started = time.process_time()
        for _ in range(50):
            chain.small_features(pictures)
        return (time.process_time() - started) / 50 / REGIONS


def main() -> None:
    """Watch the stream until it ends."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parking", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--page", action="store_true")
    parser.add_argument("--clip", type=Path)
    given, ages, delays, wrong, usage = parser.parse_args(), list[float](), [], 0, []
    announced = set[tuple[str, int]]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        if not (clip := given.clip or folder / "stream.mp4").exists():
            write_video(clip, frames(given.parking), RATE)
        enrol(given.parking, [*map(str, range(REGIONS))], given.bundle, 0, folder / "lot.zip")
        stack.callback((server := rtsp_server(folder, "word")).stop)
        place, port, started = f"127.0.0.1:{server.port}/camera", free_port(), time.monotonic()
        sending = clip, f"rtsp://{place}", started, 60 * given.minutes
        threading.Thread(target=publish, args=sending, daemon=True).start()
        watch = command("watch", f"rtsp://viewer:word@{place}", folder / "lot.zip")
        watch += ["--bundle", given.bundle, *["--page", "--port", str(port)] * given.page]
        process = stack.enter_context(subprocess.Popen(watch, stdout=subprocess.PIPE))
        stack.callback(process.terminate)
        if given.page:
            looking = f"http://127.0.0.1:{port}", started + 60 * given.minutes - 2, ages
            threading.Timer(20, look_at, looking).start()
        watcher = psutil.Process(process.pid)
        for line in process.stdout or ():
            event, seconds = json.loads(line), time.monotonic() - started
            if not event["available"]:
                break
            number, lasted = phase_of(int(event["region"]), seconds)
            if seconds < LEARNING:
                continue
            # After a wrong event, the right one that mends it is no news of a change.
            change = event["region"], round(seconds - lasted)
            if event["label"] != LABELS[number % 2]:
                wrong += 1
            elif change not in announced:
                delays.append(lasted - HOLD)
                announced.add(change)
            disk = sum(one.stat().st_size for one in folder.glob("lot-*/**/*.jpg"))
            usage.append((seconds, sum(watcher.cpu_times()[:2]), watcher.memory_info().rss, disk))
    changes = (60 * given.minutes - LEARNING) * REGIONS / STATE_SECONDS
    print(f"{len(delays)} right events and {wrong} wrong ones, for about {changes:.0f} changes.")
    print(
        "Beyond the hold (median, 95%, most):",
        np.percentile(delays, [50, 95, 100]).round(2),
    )
    print(f"{100 * np.mean(np.array(delays) < 2):.1f}% came within 2 s.")
    if ages:
        print("Age of the picture:", np.percentile(ages, [50, 95, 100]).round(2))
    seconds, busy = np.subtract(usage[-1], usage[0])[:2]
    print(f"It kept {busy / seconds:.2f} cores busy, decoding included.")
    print(f"That is {1000 * busy / seconds / REGIONS / 5:.1f} ms of a core for a region's look.")
    print(f"The small network alone takes {1000 * small_network_seconds(given.bundle):.1f} ms.")
    sixths = [part.max(0)[2:] / 2**20 for part in np.array_split(np.array(usage), 6)]
    print("MiB of memory and of disk, in each sixth:", *np.round(sixths).T)


if __name__ == "__main__":
    main()
