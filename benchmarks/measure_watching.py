"""Check `watch` on two of Intel's sample videos (CC BY 4.0), against model-labelled changes.

    python benchmarks/measure_watching.py VIDEOS --bundle DIR [--seeds 3]

VIDEOS holds bottle-detection.mp4 and car-detection.mp4. Each task enrols five random frames of each
state, and watches the whole clip at the default options. A change is found if it gives one event
within a second of it. The times were read by a model from frames 0.3 to 0.4 seconds apart.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from onesdaug.classifier import open_classifier
from onesdaug.inputs.images.region import Region
from onesdaug.inputs.reader import Source
from onesdaug.inputs.video.sampling import spaced_frames
from onesdaug.reports.pages import Table, markdown
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.watch.watcher import Watcher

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
        if min(abs(frame.seconds - time) for time in task.times[1:]) > CLEAR_SECONDS:
            state = task.state(int(np.searchsorted(task.times, frame.seconds, "right")) - 1)
            frames[state].append(Source(frame.picture(), state))
    examples = [
        own[n] for own in frames.values() for n in random.choice(len(own), EXAMPLES, replace=False)
    ]
    empty = open_classifier(chain)
    empty = replace(empty, enrolment=empty.enrolment.with_region(task.region, file))
    empty.add(examples).stored().save(file)


def measure(task: Task, videos: Path, chain: SharedChain, seed: int) -> list[str]:
    """Return one row of the table."""
    clip = videos / f"{task.clip}-detection.mp4"
    with TemporaryDirectory() as folder:
        enrol(task, clip, chain, seed, file := Path(folder, "task.zip"))
        watcher = Watcher(str(clip), [file], chain, hold=1.0)
        events = list(watcher)
    others, errors = list(events), []
    for number, time in enumerate(task.times):
        alike = [e for e in others if e.label == task.state(number) and abs(e.seconds - time) <= 1]
        if alike:
            others.remove(alike[0])
            errors.append(abs(alike[0].seconds - time))
    return [
        task.name,
        str(seed),
        f"{len(errors)} of {len(task.times)}",
        f"{max(errors, default=0):.1f}",
        ", ".join(f"{event.label} at {event.seconds:.1f}" for event in others) or "none",
        f"{watcher.encoded} of {watcher.feed.frames:,}",
    ]


def main() -> None:
    """Print a table in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    with SharedChain(given.bundle, DeviceOptions()) as chain:
        rows = [measure(t, given.videos, chain, s) for t in TASKS for s in range(given.seeds)]
    headings = ["Task", "Seed", "States found", "Worst error, s", "Other events", "Frames encoded"]
    print(markdown([Table(headings, rows)]))


if __name__ == "__main__":
    main()
