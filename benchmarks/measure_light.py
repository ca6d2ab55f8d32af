"""Measure what light views do by day and in imitated night, beside the recipes of two rivals.

    python benchmarks/measure_light.py parking grocery waste leaves steel --bundle DIR \
        [--rivals MOBILENET_BUNDLE DINOV2_BUNDLE] [--scenes FOLDER]

A dataset with `day-1` and `day-2` is taught a space at a time on the first, and tested on the
second. One with `train` and `test` is taught on the first. Any other keeps every other photo, as
the rest were used for tuning. A rival is logistic regression on its bundle's frozen features, as in
Frigate (a MobileNet) and VisionState (DINOv2-small). `--scenes` is frames from a fixed camera, of
which tasks are made whose class is the light, a colour or a position.
"""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.linear_model import LogisticRegression

from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.classifier.enrolment import EncodedExamples
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.classifier.light_views import EncodedViews
from onesdaug.evaluation.features import DatasetFeatures, name_vectors
from onesdaug.evaluation.fixed_set import calibration_error
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.images.light import EXAMPLES_A_CLASS
from onesdaug.inputs.reader import Reader
from onesdaug.reports.pages import Table, markdown
from onesdaug.runtime.shared import DeviceOptions, SharedChain

WAY, POOL, QUERIES, EPISODES, PRODUCTS, SURE = 6, 6, 24, 60, 27, 0.9
SPACE_POOL = 3
NIGHT = (
    ("colorchannelmixer", ".5:.35:.15:0:.5:.35:.15:0:.5:.35:.15"),
    ("format", "gray"),
    ("gblur", "sigma=0.8"),
    ("vignette", "angle=PI/5:dither=0"),
    ("lut", "c0='150*pow(val/255,1.2)'"),
    ("noise", "c0s=12:c0_seed=1"),
)
"""FFmpeg's filters for an infrared camera. They share no code with the light views."""
Classes = dict[str, list[Path]]
Marks = defaultdict[str, list[float]]


@dataclass(frozen=True)
class Task:
    """The photos to draw examples from, and the queries by day and at night."""

    pool: Classes
    day: Classes
    night: Classes


def at_night(classes: Classes, folder: Path) -> Classes:
    """Write an imitation of each photo at night."""

    def darkened(path: Path) -> Path:
        frame = av.VideoFrame.from_image(Image.open(path).convert("RGB"))
        graph = av.filter.Graph()
        size = frame.width, frame.height
        source = graph.add_buffer(None, *size, frame.format, time_base=Fraction(1))
        filters = [graph.add(*one) for one in NIGHT]
        graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
        graph.vpush(frame)
        graph.vpull().to_image().save(out := new_file(folder), quality=70)
        return out

    return {name: list(map(darkened, paths)) for name, paths in classes.items()}


def new_file(folder: Path) -> Path:
    """Return a name for another JPEG in the folder."""
    return folder / f"{sum(1 for _ in folder.iterdir())}.jpg"


def some(classes: Classes, start: int, stop: int) -> Classes:
    """Return a slice of each class's photos, in a random order that is always the same."""
    orders = {name: np.random.default_rng(0).permutation(len(p)) for name, p in classes.items()}
    return {name: [classes[name][n] for n in order[start:stop]] for name, order in orders.items()}


def tasks_of(path: Path, folder: Path) -> Iterator[Task]:
    """Yield a dataset's tasks: one for each space of a car park, or else one."""
    if (path / "day-1").is_dir():
        days = [load_dataset(path / day).classes for day in ("day-1", "day-2")]
        for space in sorted({re.sub("_.*", "_", p.name) for own in days[0].values() for p in own}):
            first, second = (
                {name: [p for p in own if p.name.startswith(space)] for name, own in day.items()}
                for day in days
            )
            if min(map(len, first.values())) >= SPACE_POOL:
                night = at_night({name: own[::2] for name, own in second.items()}, folder)
                yield Task(some(first, 0, SPACE_POOL), second, night)
    elif (path / "support-5.csv").is_file():
        pool, test = (load_dataset(path / name).classes for name in ("support-5.csv", "test.csv"))
        names = sorted(pool)[:: len(pool) // PRODUCTS]
        test = {name: test[name] for name in names}
        yield Task({name: pool[name][:3] for name in names}, test, at_night(test, folder))
    else:
        half = {name: own[1::2] for name, own in load_dataset(path).classes.items()}
        queries = some(half, POOL, POOL + QUERIES)
        yield Task(some(half, 0, POOL), queries, at_night(queries, folder))


def _marked(picture: Image.Image, colour: str, x: float) -> Image.Image:
    left, top, side = x * picture.width, 0.3 * picture.height, 0.2 * picture.height
    marked = picture.copy()
    ImageDraw.Draw(marked).ellipse((left, top, left + side, top + side), colour, "black", 3)
    return marked


SCENE_TASKS: dict[str, dict[str, Callable[[Image.Image], Image.Image]]] = {
    "lamp": {"on": lambda p: p, "off": lambda p: ImageEnhance.Brightness(p).enhance(0.35)},
    "signal": {"red": lambda p: _marked(p, "red", 0.4), "green": lambda p: _marked(p, "lime", 0.4)},
    "tint": {"colour": lambda p: p, "grey": lambda p: ImageEnhance.Color(p).enhance(0)},
    "slider": {"a": lambda p: _marked(p, "white", 0.3), "b": lambda p: _marked(p, "white", 0.45)},
}


def scene_tasks(frames: Sequence[Path], folder: Path) -> Iterator[tuple[str, list[Task]]]:
    """Yield tasks in which each class is a change to other frames of one scene."""
    for name, changes in SCENE_TASKS.items():
        classes: Classes = defaultdict(list)
        for number, (label, change) in enumerate(changes.items()):
            for frame in frames[number :: len(changes)]:
                change(Image.open(frame).convert("RGB")).save(out := new_file(folder), quality=85)
                classes[label].append(out)
        yield name, [Task(some(classes, 0, 3), some(classes, 3, 3 + QUERIES), {})]


def blank_frames(folder: Path) -> Iterator[Path]:
    """Write flat and covered frames of several colours, each with several levels of noise."""
    random = np.random.default_rng(0)
    glow = np.hanning(240)[:, None, None] * np.hanning(320)[:, None]
    for levels in (
        0,
        24,
        96,
        180,
        255,
        (0, 0, 200),
        (0, 128, 0),
        glow * (170, 60, 40),
        140 + 70 * glow,
    ):
        for noise in (0, 2, 6):
            pixels = levels + random.normal(0, noise, (240, 320, 1)) + np.zeros(3)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out := new_file(folder))
            yield out


def episodes(tasks: Sequence[Task], shot: int) -> Iterator[Task]:
    """Yield tasks of up to `WAY` classes, whose pools are their examples."""
    for seed in range(max(EPISODES, 3 * len(tasks))):
        task, random = tasks[seed % len(tasks)], np.random.default_rng(seed)
        names = sorted(random.permutation(list(task.pool))[:WAY].tolist())
        pools = {name: task.pool[name] for name in names}
        drawn = {
            n: [own[i] for i in random.permutation(len(own))[:shot]] for n, own in pools.items()
        }
        day, night = ({n: one[n] for n in names if one.get(n)} for one in (task.day, task.night))
        yield Task(drawn, day, night)


class Encoder:
    """A bundle, which remembers what it has made of each file and name."""

    def __init__(self, chain: SharedChain, cache: FeatureCache) -> None:
        self._chain, self._cache = chain, cache
        self._features: dict[Path, np.ndarray] = {}
        self._views: dict[Path, EncodedViews] = {}
        empty = open_classifier(chain, tuned=False)
        references = chain.opened.reference_features
        self._empty = replace(empty, enrolment=empty.enrolment.with_references(references))

    def features(self, paths: Sequence[Path]) -> np.ndarray:
        """Return (photos, 1, width)."""
        if new := [path for path in paths if path not in self._features]:
            self._features.update(zip(new, self._files(new).originals(), strict=True))
        return np.array([self._features[path] for path in paths])

    def enrol(self, examples: Classes, *, light: bool) -> FewShotClassifier:
        """Return the classifier that `enroll` would make."""
        paths = [path for own in examples.values() for path in own]
        entries = [
            EnrolledExample.of(n, p.name, str(p)) for n, own in examples.items() for p in own
        ]
        vectors = name_vectors(self._chain.opened, self._cache, list(examples))
        owners = (
            [path for own in examples.values() for path in own[:EXAMPLES_A_CLASS]] if light else []
        )
        if new := [path for path in owners if path not in self._views]:
            found = map(EncodedViews, *self._files(new).light(range(len(new))))
            self._views.update(zip(new, found, strict=True))
        views = {str(path): self._views[path] for path in owners}
        names = dict(zip(examples, vectors, strict=True))
        return self._empty.join(
            [EncodedExamples(entries, self.features(paths), None, names, None, views)]
        )

    def _files(self, paths: Sequence[Path]) -> DatasetFeatures:
        return DatasetFeatures(self._chain.opened, self._cache, Reader().files(paths))


def mark_ours(
    encoder: Encoder, task: Task, others: dict[str, list[Path]], marks: Marks, *, light: bool
) -> None:
    """Record our answers to an episode's queries, and to images that have no class."""
    predictor = encoder.enrol(task.pool, light=light).predictor
    for time, queries in (("day", task.day), ("night", task.night)):
        for name, paths in queries.items():
            for one in predictor.results(list(encoder.features(paths))):
                marks[f"right by {time}"].append(one.label == name)
                marks[f"best by {time}"].append(one.best_label == name)
                marks[f"score by {time}"].append(one.best_score)
                marks[f"unknown by {time}"].append(one.unknown)
                marks[f"sure and wrong by {time}"].append(
                    one.label != name and one.confidence >= SURE
                )
    for kind, paths in others.items():
        found = predictor.answers(encoder.features(paths), "auto")
        marks[f"{kind} refused"] += found.unknown.tolist()


def mark_rival(encoder: Encoder, task: Task, marks: Marks) -> None:
    """Record the answers of scikit-learn's logistic regression, which knows no `unknown`."""
    labels = [name for name, own in task.pool.items() for _ in own]
    features = encoder.features([path for own in task.pool.values() for path in own])
    fitted = LogisticRegression(max_iter=1000).fit(features[:, 0], labels)
    for time, queries in (("day", task.day), ("night", task.night)):
        for name, paths in queries.items():
            right = (fitted.predict(encoder.features(paths)[:, 0]) == name).tolist()
            marks[f"right by {time}"] += right
            marks[f"best by {time}"] += right


def figures(marks: Marks) -> dict[str, float]:
    """Return the mean of each kind of mark as a percentage, and the calibration error by day."""
    found = {name: 100 * float(np.mean(own)) for name, own in marks.items() if "score" not in name}
    if "score by day" in marks:
        scores, right = np.array(marks["score by day"]), np.array(marks["best by day"])
        found["calibration error"] = calibration_error(scores, right)
    return found


def main() -> None:
    """Print a table for one example a class, and one for three."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+", help="two or more, of unrelated things")
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--rivals", type=Path, nargs="*", default=[])
    parser.add_argument("--scenes", type=Path)
    options = parser.parse_args()

    with TemporaryDirectory() as scratch, FeatureCache() as cache:
        folder = Path(scratch)
        ours, *rivals = (
            Encoder(SharedChain(path, DeviceOptions()), cache)
            for path in (options.bundle, *options.rivals)
        )
        sets = {path.name: list(tasks_of(path, folder)) for path in options.datasets}
        photos = {n: [p for t in own for c in t.day.values() for p in c] for n, own in sets.items()}
        unrelated = {name: some(photos, 0, 15)[name] for name in photos}
        blanks = list(blank_frames(folder))
        if options.scenes:
            sets |= dict(scene_tasks(sorted(options.scenes.iterdir()), folder))
        for shot in (1, 3):
            rows = []
            for name, tasks in sets.items():
                strangers = [
                    path for other in unrelated if other != name for path in unrelated[other]
                ]
                others = {"unrelated": strangers, "blanks": blanks}
                marks = defaultdict[str, Marks](lambda: defaultdict(list))
                for task in episodes(tasks, shot):
                    mark_ours(ours, task, others, marks["no light views"], light=False)
                    mark_ours(ours, task, others, marks["light views"], light=True)
                    for path, rival in zip(options.rivals, rivals, strict=True):
                        mark_rival(rival, task, marks[path.name])
                rows += [(name, system, figures(own)) for system, own in marks.items()]
            columns = list(rows[0][2])
            cells = [
                [name, system, *(f"{row[c]:.1f}" if c in row else "" for c in columns)]
                for name, system, row in rows
            ]
            table = markdown([Table(["Data", "System", *columns], cells)])
            print(f"From {shot} of each class:", table, sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
