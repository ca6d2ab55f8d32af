"""Check `watch` on two of Intel's sample videos (CC BY 4.0), against model-labelled changes.

    python -m benchmarks.measure_watching VIDEOS --bundle DIR [--seeds 3] [--against CHECKOUT DIR]

VIDEOS holds bottle-detection.mp4 and car-detection.mp4. Each task enrols five random frames of each
state, and watches the whole clip at the default options. A change is found if it gives one event
within a second of it. The times were read by a model from frames 0.3 to 0.4 seconds apart.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from onesdaug.bundle.manifest import SMALL
from onesdaug.classifier import open_classifier
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.reader import Source
from onesdaug.inputs.video.sampling import spaced_frames
from onesdaug.reports.pages import Table, markdown
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.watch.events import Event
from onesdaug.watch.watcher import Watcher
from tests.support.commands import command
from tests.support.videos import ffmpeg

EXAMPLES, CLEAR_SECONDS = 5, 0.5


@dataclass(frozen=True)
class Task:
    """A question about a clip, and the times at which its answer changes."""

    name: str
    clip: str
    region: Region | None
    times: tuple[float, ...]
    states: tuple[str, ...]
    """The states in turn, which repeat."""

    def state(self, number: int) -> str:
        """Return the state that starts at `times[number]`."""
        return self.states[number % len(self.states)]


BOTTLE = ("bottle", "no bottle")
COUNTS = tuple("three two three one two three two three".split())
TASKS = (
    Task("cars", "car", None, (0, 4.5, 8.4, 14.7, 19.0, 25.3, 27.8), ("empty", "car")),
    Task("left bottle", "bottle", (0, 0, 0.33, 1), (0, 7.1, 11.4, 17.8, 27.5), BOTTLE),
    Task("middle bottle", "bottle", (0.33, 0, 0.67, 1), (0, 17.8, 22.2), BOTTLE),
    Task("right bottle", "bottle", (0.67, 0, 1, 1), (0, 32.0, 34.9), BOTTLE),
    Task("count", "bottle", None, (0, 7.1, 11.4, 17.8, 22.2, 27.5, 32.0, 34.9), COUNTS),
)


def enrol(task: Task, clip: Path, chain: SharedChain, seed: int, file: Path) -> None:
    """Write an enrolment of random frames that are not close to a change."""
    random, frames = np.random.default_rng(seed), {state: list[Source]() for state in task.states}
    for frame in spaced_frames(clip, gap=0.25):
        if min(abs(frame.seconds - start) for start in task.times[1:]) > CLEAR_SECONDS:
            state = task.state(int(np.searchsorted(task.times, frame.seconds, "right")) - 1)
            frames[state].append(Source(frame.picture(), state))
    examples = [
        own[n] for own in frames.values() for n in random.choice(len(own), EXAMPLES, replace=False)
    ]
    empty = open_classifier(chain)
    empty = replace(empty, enrolment=empty.enrolment.with_region(task.region, file))
    empty.add(examples).stored().save(file)


def watch(clip: Path, file: Path, chain: SharedChain) -> tuple[list[Event], int]:
    """Return the events of a recording, and how many times the encoder ran."""
    watcher = Watcher(str(clip), [file], chain, partial(open_classifier, chain))
    return list(watcher), watcher.encoded


def without_small_network(folder: Path) -> SharedChain:
    """Open a bundle as if it had been exported with `--small-network none`."""
    chain = SharedChain(folder, DeviceOptions())
    del chain.bundle.manifest.graphs[SMALL]
    return chain


def measure(
    task: Task, clip: Path, file: Path, chain: SharedChain, alone: SharedChain
) -> list[str]:
    """Return one row of the table."""
    (events, runs), (expected, most) = (watch(clip, file, one) for one in (chain, alone))
    others, errors = list(events), []
    for number, start in enumerate(task.times):
        alike = [e for e in others if e.label == task.state(number) and abs(e.seconds - start) <= 1]
        if alike:
            others.remove(alike[0])
            errors.append(abs(alike[0].seconds - start))
    ours, theirs = ({(e.seconds, e.label) for e in found} for found in (events, expected))
    return [
        task.name,
        f"{len(errors)} of {len(task.times)}",
        ", ".join(f"{event.label} at {event.seconds:.1f}" for event in others) or "none",
        "yes" if ours == theirs else f"{sorted(ours - theirs)} for {sorted(theirs - ours)}",
        f"{runs} of {most}",
    ]


def race(videos: Path, bundle: Path, other: Path, other_bundle: Path, folder: Path) -> None:
    """Time `watch` of this checkout and of another, on the bottle clip with a shaking camera."""
    shake = "crop=iw-16:ih-16:8+7*sin(n/3):8+7*cos(n/4),noise=alls=6:allf=t"
    ffmpeg(f"-stream_loop 2 -i {videos / 'bottle-detection.mp4'} -vf {shake} moving.mp4", folder)
    for state, seconds in (("bottle", (1, 4, 13, 30, 37)), ("empty", (8, 10, 19, 22, 26))):
        (folder / "examples" / state).mkdir(parents=True)
        for second in seconds:
            ffmpeg(f"-ss {second} -i moving.mp4 -frames:v 1 examples/{state}/{second}.png", folder)
    enroll = "enroll examples --replace --region 0 0 0.33 1 --out"
    for number, (checkout, own) in enumerate([(Path.cwd(), bundle), (other, other_bundle)] * 2):
        how: dict[str, Any] = {"cwd": folder, "capture_output": True, "check": True}
        how["env"] = os.environ | {"PYTHONPATH": str(checkout), "ONESDAUG_BUNDLE": str(own)}
        subprocess.run(command(*enroll.split(), file := f"{number % 2}.zip"), **how)
        started = time.perf_counter()
        found = json.loads(
            subprocess.run(command("watch", "moving.mp4", file, "--json"), **how).stdout
        )
        events = " ".join(f"{one['label']}@{one['seconds']:.1f}" for one in found["events"])
        print(
            f"{checkout}: {time.perf_counter() - started:.1f} s, {found['encoded']} runs, {events}"
        )


def main() -> None:
    """Print a table in Markdown, or the times of a race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=os.path.abspath)
    parser.add_argument("--bundle", type=os.path.abspath, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--against", type=os.path.abspath, nargs=2, metavar=("CHECKOUT", "BUNDLE"))
    given, rows = parser.parse_args(), []
    videos, bundle = Path(given.videos), Path(given.bundle)
    with (
        TemporaryDirectory() as folder,
        SharedChain(bundle, DeviceOptions()) as chain,
        without_small_network(bundle) as alone,
    ):
        if given.against:
            race(videos, bundle, Path(given.against[0]), Path(given.against[1]), Path(folder))
            return
        for task, seed in product(TASKS, range(given.seeds)):
            clip, file = videos / f"{task.clip}-detection.mp4", Path(folder, "task.zip")
            enrol(task, clip, chain, seed, file)
            rows.append(measure(task, clip, file, chain, alone))
    headings = ["Task", "States found", "Other events", "As the encoder alone", "Encoder's runs"]
    print(markdown([Table(headings, rows)]))


if __name__ == "__main__":
    main()
