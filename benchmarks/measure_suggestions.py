"""Compare suggested labels with random ones, by the accuracy on the rest of a heap.

    python benchmarks/measure_suggestions.py DATASET... --bundle DIR

Each heap is a random 80% of up to ten classes. In a skewed heap one class is 70%, and the figure is
the mean recall. Labels come from the truth. Suggestions come eight at a time, as `teach` asks, and
know nothing of the number of classes. Class names are not used.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.classifier.enrolment import EncodedExamples
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.evaluation.features import DatasetFeatures
from onesdaug.inputs.datasets import load_dataset
from onesdaug.reports.pages import Table, markdown
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.teach.sorted_heap import ASKED_AT_ONCE

WAY, BUDGETS = 10, (2, 4)


def draw_heap(labels: np.ndarray, random: np.random.Generator, *, skewed: bool) -> np.ndarray:
    """Return the rows of one heap."""
    classes = random.permutation(np.unique(labels))[:WAY]
    members = [random.permutation(np.flatnonzero(labels == one)) for one in classes]
    if skewed:
        each = max(2, round(len(members[0]) * 3 / 7 / (len(classes) - 1)))
        return np.concatenate([members[0], *(rows[:each] for rows in members[1:])])
    return np.concatenate([rows[: len(rows) * 4 // 5] for rows in members])


def taught(
    empty: FewShotClassifier, features: np.ndarray, labels: np.ndarray, rows: list[int]
) -> FewShotClassifier:
    """Return a classifier with these rows as its examples."""
    entries = [EnrolledExample.of(str(labels[row]), str(row), str(row)) for row in rows]
    return empty.join([EncodedExamples(entries, features[rows], None)])


def suggested(
    empty: FewShotClassifier, features: np.ndarray, labels: np.ndarray, count: int, step: int
) -> list[int]:
    """Return `count` rows, asked for `step` at a time."""
    rows = list[int]()
    while len(rows) < count:
        rows += taught(empty, features, labels, rows).suggest_among(features, step)
    return rows[:count]


def trial(
    empty: FewShotClassifier,
    features: np.ndarray,
    labels: np.ndarray,
    heap: np.ndarray,
    *,
    skewed: bool,
) -> list[float]:
    """Return the accuracy of random, suggested and all-at-once labels, at each budget.

    A skewed heap has too few rare images to test on, so all unlabelled ones of its classes count.
    """
    way = len(np.unique(labels[heap]))
    most, own = min(way * max(BUDGETS), len(heap) - 1), (features[heap], labels[heap])
    orders = [list(range(most)), *(suggested(empty, *own, most, n) for n in (ASKED_AT_ONCE, most))]
    pool, found = np.flatnonzero(np.isin(labels, labels[heap])) if skewed else heap, []
    for budget in BUDGETS:
        for rows in (heap[order[: way * budget]].tolist() for order in orders):
            classifier, rest = taught(empty, features, labels, rows), np.setdiff1d(pool, rows)
            best = (
                classifier.predictor.answers(features[rest], "off").best
                if classifier.is_ready
                else 0
            )
            right = np.array(classifier.classes, int)[best] == labels[rest]
            recalls = [right[labels[rest] == one].mean() for one in np.unique(labels[rest])]
            found.append(100 * float(np.mean(recalls if skewed else right)))
    return found


def main() -> None:
    """Print a table in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--heaps", type=int, default=20)
    given, found = parser.parse_args(), dict[tuple[str, str], np.ndarray]()
    with (
        SharedChain(given.bundle, DeviceOptions()) as shared,
        FeatureCache() as cache,
    ):
        chain, empty = shared.opened, open_classifier(shared, changes={"names": False})
        empty = replace(empty, enrolment=empty.enrolment.with_references(chain.reference_features))
        for kind in ("even", "skewed"):
            for data in map(load_dataset, given.datasets):
                features = DatasetFeatures(chain, cache, data.reader.files(data.paths)).originals()
                random, skewed = np.random.default_rng(0), kind == "skewed"
                heaps = [
                    random.permutation(draw_heap(data.labels, random, skewed=skewed))
                    for _ in range(given.heaps)
                ]
                trials = [
                    trial(empty, features, data.labels, heap, skewed=skewed) for heap in heaps
                ]
                found[kind, data.origin.name] = np.mean(trials, 0)
            found[kind, "Mean"] = np.mean([v for key, v in found.items() if key[0] == kind], 0)
    ways = [f"{way}, {n} a class" for n in BUDGETS for way in ("Random", "Suggested", "At once")]
    rows = [[*key, *(f"{value:.1f}" for value in values)] for key, values in found.items()]
    print(markdown([Table(["Heap", "Data", *ways], rows)]))


if __name__ == "__main__":
    main()
