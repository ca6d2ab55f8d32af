"""Measure the defaults on enrolments such as users make: unequal, in bursts, with unrelated photos.

    python benchmarks/measure_enrolments.py DATASET DATASET... --bundle DIR [--tables bursts]

Each episode draws up to six classes of a dataset, enrols some of their photos in a classifier,
and classifies the rest. Unrelated photos come from the other datasets. It prints tables in
Markdown. Features go through the cache, as those of `onesdaug eval` do.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageEnhance

from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.classifier.checks import review
from onesdaug.classifier.enrolment import EncodedExamples
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.evaluation.features import DatasetFeatures, name_vectors
from onesdaug.evaluation.fixed_set import calibration_error
from onesdaug.inputs.datasets import load_dataset
from onesdaug.reports.pages import Table, markdown
from onesdaug.runtime.shared import DeviceOptions, SharedChain

WAY, QUERIES, UNRELATED, POOL = 6, 15, 60, 20
BURST_CLASSES, BURST_PHOTOS, BURST = 6, 6, 5
"""The first classes' first photos each get a burst of this many shots."""


@dataclass(frozen=True)
class Photos:
    """The features of a dataset, as (images, 1, width), by class."""

    name: str
    classes: dict[str, np.ndarray]
    bursts: dict[str, np.ndarray]
    """(photos, shots, 1, width). The first shot is the photo itself."""
    names: dict[str, np.ndarray]


@dataclass(frozen=True)
class Episode:
    """The photos of a few classes in a random order: the queries, and those to draw from."""

    empty: FewShotClassifier
    photos: Photos
    queries: dict[str, np.ndarray]
    rest: dict[str, np.ndarray]
    unrelated: np.ndarray
    random: np.random.Generator

    def first(self, count: int) -> dict[str, np.ndarray]:
        """Return this many examples of each class, or all that it has."""
        return {name: features[:count] for name, features in self.rest.items()}

    def enrol(
        self, examples: dict[str, np.ndarray], pool: np.ndarray | None = None
    ) -> FewShotClassifier:
        """Return a classifier that knows these examples."""
        labels = [name for name, features in examples.items() for _ in features]
        entries = [EnrolledExample.of(name, str(row), str(row)) for row, name in enumerate(labels)]
        names = {name: self.photos.names[name] for name in examples if self.photos.names}
        features = np.concatenate(list(examples.values()))
        made = self.empty.join([EncodedExamples(entries, features, None, names)])
        if pool is None:
            return made
        pooled = made.enrolment.with_array("unlabelled", pool[:, 0], unlabelled=len(pool))
        return replace(made, enrolment=pooled)


@dataclass
class Tally:
    """The marks behind one row of a table, by column."""

    marks: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def ask(
        self, column: str, classifier: FewShotClassifier, queries: dict[str, np.ndarray]
    ) -> None:
        """Classify the queries, and record each class's recall and each query's answer."""
        for name, features in queries.items():
            results = list(classifier.predictor.results(list(features)))
            right = [one.best_label == name for one in results]
            self.marks[column].append(sum(right) / len(right))
            self.marks[f"{column} right"] += right
            self.marks[f"{column} score"] += [one.confidence for one in results]
            self.marks[f"{column} accepted"] += [not one.unknown for one in results]

    def percent(self, column: str) -> float:
        """Return the mean of a column's marks, as a percentage."""
        return 100 * float(np.mean(self.marks[column])) if self.marks[column] else np.nan

    def calibration(self, column: str) -> float:
        """Return the calibration error of a column's answers, in points."""
        scores, right = (np.array(self.marks[f"{column} {kind}"]) for kind in ("score", "right"))
        return calibration_error(scores, right)


def balanced(episodes: list[Episode]) -> dict[str, float]:
    """Equal classes: accuracy, calibration error, known photos accepted, unrelated ones refused."""
    row = {}
    for shot in (1, 5):
        tally = Tally()
        for one in episodes:
            classifier = one.enrol(one.first(shot))
            tally.ask("all", classifier, one.queries)
            results = classifier.predictor.results(list(one.unrelated))
            tally.marks["refused"] += [result.unknown for result in results]
        row[f"Right, from {shot}"] = tally.percent("all")
        row[f"Calibration error, from {shot}"] = tally.calibration("all")
        row[f"Accepted, from {shot}"] = tally.percent("all accepted")
        row[f"Refused, from {shot}"] = tally.percent("refused")
    return row


def unequal(episodes: list[Episode]) -> dict[str, float]:
    """Half the classes have one example: their recall, and the mean recall of all."""
    row = {}
    for many in (10, 50):
        tally = Tally()
        for one in episodes:
            lone = list(one.rest)[: len(one.rest) // 2]
            classifier = one.enrol(one.first(many) | {name: one.rest[name][:1] for name in lone})
            tally.ask("lone", classifier, {name: one.queries[name] for name in lone})
            tally.ask("all", classifier, one.queries)
        row[f"Lone, beside {many}"] = tally.percent("lone")
        row[f"All, beside {many}"] = tally.percent("all")
    return row


def bursts(episodes: list[Episode]) -> dict[str, float]:
    """Each example is replaced by a burst: the change in each figure."""
    row = {}
    for shot in (1, 5):
        tally = Tally()
        for one in episodes:
            photos = one.photos
            drawn = {name: one.random.permutation(b)[:shot] for name, b in photos.bursts.items()}
            queries = {name: photos.classes[name][BURST_PHOTOS:][:QUERIES] for name in drawn}
            for column, shots in (("single", 1), ("burst", BURST)):
                examples = {name: np.concatenate(b[:, :shots]) for name, b in drawn.items()}
                classifier = one.enrol(examples)
                tally.ask(column, classifier, queries)
                if (estimate := classifier.predictor.fit.accuracy) is not None:
                    tally.marks[f"{column} estimate"].append(estimate / 100)
        kinds = ["right", "score", "accepted"] + ["estimate"] * (shot > 1)
        for kind in kinds:
            change = tally.percent(f"burst {kind}") - tally.percent(f"single {kind}")
            row[f"{kind.capitalize()}, from {shot}"] = change
    return row


def chance(episodes: list[Episode]) -> dict[str, float]:
    """Two thirds of the photos of four classes are shuffled among them, so little can be right."""
    tally = Tally()
    for one in episodes:
        names, parts = list(one.rest)[:4], []
        for part in (one.first(5), one.queries):
            features = np.concatenate([part[name] for name in names])
            rows = np.flatnonzero(one.random.random(len(features)) < 2 / 3)
            features[rows] = one.random.permutation(features[rows])
            parts.append(dict(zip(names, np.array_split(features, len(names)), strict=True)))
        classifier = one.enrol(parts[0])
        tally.ask("all", classifier, parts[1])
        kinds = {doubt.kind for doubt in review(classifier.enrolment).doubts}
        tally.marks["told"].append("not told apart" in kinds)
    return {
        "Right": tally.percent("all"),
        "Calibration error": tally.calibration("all"),
        "Said not to be told apart": tally.percent("told"),
    }


def pools(episodes: list[Episode]) -> dict[str, float]:
    """Three classes of one example get an unlabelled pool: the gain, and the calibration error."""
    tally, kinds = Tally(), ("Own classes", "Half others", "Only others")
    for one in episodes:
        classes = list(one.rest)
        own, others = classes[: len(classes) // 2], classes[len(classes) // 2 :]
        examples, queries = {n: one.rest[n][:1] for n in own}, {n: one.queries[n] for n in own}
        tally.ask("none", one.enrol(examples), queries)
        for kind, members in zip(kinds, (own, classes, others), strict=True):
            pool = np.concatenate([one.rest[name][1 : 1 + POOL] for name in members])
            tally.ask(kind, one.enrol(examples, pool), queries)
    gains = {kind: tally.percent(kind) - tally.percent("none") for kind in kinds}
    return gains | {"Calibration error, own classes": tally.calibration(kinds[0])}


def warnings(episodes: list[Episode]) -> dict[str, float]:
    """Five examples a class, as they are and with two labels swapped: "check its label"."""
    tally, shot = Tally(), 5
    for one in episodes:
        clean = one.first(shot)
        a, b = list(clean)[:2]
        swapped = clean | {x: np.vstack([clean[y][:1], clean[x][1:]]) for x, y in ((a, b), (b, a))}
        for examples, wrong in ((clean, set()), (swapped, {"0", str(len(clean[a]))})):
            doubts = review(one.enrol(examples).enrolment).doubts
            named = {doubt.example for doubt in doubts if doubt.kind == "looks like another class"}
            tally.marks["Warnings that are right"] += [name in wrong for name in named]
            tally.marks["Swaps found"] += [name in named for name in wrong]
            if not wrong:
                tally.marks["Clean enrolments warned"].append(bool(named))
    return {column: tally.percent(column) for column in tally.marks}


TABLES: dict[str, Callable[[list[Episode]], dict[str, float]]] = {
    table.__name__: table for table in (balanced, unequal, bursts, chance, pools, warnings)
}


def shaken(photo: Image.Image, random: np.random.Generator) -> Image.Image:
    """Return the next shot of a hand-held burst: turned, moved and lit a little differently."""
    left, top, right, bottom = random.uniform(0.01, 0.05, 4) * (photo.size * 2)
    turned = photo.rotate(random.uniform(-1, 1), Image.Resampling.BICUBIC)
    box = (left, top, photo.width - right, photo.height - bottom)
    moved = turned.resize(photo.size, Image.Resampling.LANCZOS, box)
    return ImageEnhance.Brightness(moved).enhance(random.uniform(0.95, 1.05))


def encode(path: Path, shared: SharedChain, per_class: int) -> Photos:
    """Return the features of a dataset's photos, and of bursts that are made from the first."""
    data, chain = load_dataset(path).first(per_class), shared.opened
    with FeatureCache() as cache, TemporaryDirectory() as folder:

        def features(paths: Sequence[Path]) -> np.ndarray:
            return DatasetFeatures(chain, cache, data.reader.files(paths)).originals()

        def burst(photo: Path) -> np.ndarray:
            shots, random = [photo], np.random.default_rng(list(photo.name.encode()))
            for number in range(1, BURST):
                shots.append(Path(folder, f"{number}.jpg"))
                shaken(data.reader.file(photo).load(), random).save(shots[-1], quality=90)
            return features(shots)

        first = list(data.classes.items())[:BURST_CLASSES]
        named = shared.bundle.reads_names
        vectors = name_vectors(chain, cache, list(data.classes)) if named else np.zeros(0)
        return Photos(
            path.name,
            {name: features(paths) for name, paths in data.classes.items()},
            {name: np.array([burst(p) for p in paths[:BURST_PHOTOS]]) for name, paths in first},
            dict(zip(data.classes, vectors, strict=named)),
        )


def draw(
    empty: FewShotClassifier, photos: Photos, others: list[Photos], count: int
) -> Iterator[Episode]:
    """Yield episodes. A third of a class's photos, and at most `QUERIES`, are its queries."""
    unrelated = [np.concatenate(list(other.classes.values())) for other in others]
    for seed in range(count):
        random, queries, rest = np.random.default_rng(seed), {}, {}
        for name in random.permutation(list(photos.classes))[:WAY].tolist():
            features = random.permutation(photos.classes[name])
            queries[name], rest[name] = np.split(features, [min(QUERIES, len(features) // 3)])
        some = [random.choice(one, UNRELATED // len(unrelated)) for one in unrelated]
        yield Episode(empty, photos, queries, rest, np.concatenate(some), random)


def main() -> None:
    """Encode the datasets, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+", help="two or more, of unrelated things")
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--head")
    parser.add_argument("--per-class", type=int, default=65)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    if len(options.datasets) < 2:
        parser.error("give a second dataset, whose photos are unrelated to the first")

    with SharedChain(options.bundle, DeviceOptions()) as shared:
        empty = open_classifier(shared, changes={"head": options.head, "views": 0}, tuned=False)
        references = shared.opened.reference_features
        empty = replace(empty, enrolment=empty.enrolment.with_references(references))
        sets = [encode(path, shared, options.per_class) for path in options.datasets]
        for table in (TABLES[name] for name in options.tables):
            rows = {}
            for one in sets:
                others = [other for other in sets if other is not one]
                rows[one.name] = table(list(draw(empty, one, others, options.episodes)))
            columns = list(rows[sets[0].name])
            rows["Mean"] = {c: float(np.nanmean([r[c] for r in rows.values()])) for c in columns}
            cells = [[name, *(f"{row[c]:.1f}" for c in columns)] for name, row in rows.items()]
            print(table.__doc__, markdown([Table(["Data", *columns], cells)]), sep="\n\n")


if __name__ == "__main__":
    main()
