"""Compare the auto head with its ordinary alternatives, and with each kind of unlabelled pool.

    python scripts/compare_heads.py DATASET --bundle DIR [--test DATASET] [--pools]

It prints one row of Markdown for each number of shots, and needs scikit-learn. Features go through
the bundle's cache, as those of `onesdaug eval` do.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.evaluation.cache import open_cache
from onesdaug.evaluation.features import DatasetFeatures, name_vectors
from onesdaug.evaluation.fixed_set import calibration_error
from onesdaug.fewshot.fitting import Examples, fit_model
from onesdaug.fewshot.heads.auto import AutoHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.fewshot.vectors import softmax, unit
from onesdaug.inputs.datasets import load_dataset
from onesdaug.reports.pages import Table, markdown
from onesdaug.runtime.chain import Chain

QUERIES, POOL = 15, 20
"""Images of each class: the most queries, and the unlabelled ones of a balanced pool."""


@dataclass(frozen=True)
class Episode:
    """Examples and queries, and the features that are left for a pool."""

    examples: Examples
    queries: Examples
    spare: list[np.ndarray]
    strangers: np.ndarray


def draw(data: Examples, test: Examples, way: int, shot: int, seed: int) -> Episode:
    """Draw classes, their examples from `data`, and their queries from `test`, which may be it."""
    random = np.random.default_rng(seed)
    classes = random.permutation(data.labels.max() + 1)[:way]
    own = [random.permutation(data.features[data.labels == label]) for label in classes]
    asked = [one[shot : shot + QUERIES] for one in own]
    if test is not data:
        asked = [random.permutation(test.features[test.labels == c])[:QUERIES] for c in classes]
    names = None if data.names is None else data.names[classes]
    return Episode(
        Examples(np.concatenate([one[:shot] for one in own]), np.arange(way).repeat(shot), names),
        Examples(np.concatenate(asked), np.arange(way).repeat([len(one) for one in asked])),
        [one[shot + QUERIES * (test is data) :, 0] for one in own],
        random.permutation(data.features[~np.isin(data.labels, classes), 0]),
    )


def auto(examples: Examples, queries: Examples, settings: Settings) -> tuple[np.ndarray, ...]:
    """Return whether the auto head is right on each query, and its score."""
    model = fit_model(AutoHead(), settings, examples)
    scores = softmax(model.scorer.logits(queries.features) * (model.fit.scale or 1))
    return scores.argmax(-1) == queries.labels, scores.max(-1)


def heads(episodes: list[Episode], settings: Settings) -> dict[str, str]:
    """Return each head's accuracy, and the auto head's calibration error."""
    right, scores = defaultdict[str, list[bool]](list), []
    for one in episodes:
        examples, queries = one.examples, one.queries
        prototypes = PrototypeHead().fit(examples.features, examples.labels)
        right["prototypes"] += list(
            prototypes.logits(queries.features).argmax(-1) == queries.labels
        )
        logistic = LogisticRegression(C=100, max_iter=1000)
        logistic.fit(unit(examples.features[:, 0]), examples.labels)
        right["logistic"] += list(logistic.predict(unit(queries.features[:, 0])) == queries.labels)
        right["auto, no names"] += list(auto(replace(examples, names=None), queries, settings)[0])
        marks, confidence = auto(examples, queries, settings)
        right["auto"] += list(marks)
        scores += list(confidence)
    error = calibration_error(np.array(scores), np.array(right["auto"]))
    accuracies = {name: f"{100 * np.mean(marks):.1f}" for name, marks in right.items()}
    return accuracies | {"calibration error": f"{error:.1f}"}


def pool_gain(episodes: list[Episode], kind: str, settings: Settings) -> str:
    """Return the auto head's gain from one kind of pool, with its 95% interval over episodes."""
    gains, random = [], np.random.default_rng(0)
    for one in episodes:
        way = len(one.spare)
        strangers = {"half strangers": POOL // 2, "only strangers": POOL}.get(kind, 0)
        counts = np.full(way, POOL - strangers)
        if kind == "Dirichlet(0.5)":
            counts = random.multinomial(POOL * way, random.dirichlet([0.5] * way))
        own = [spare[:count] for spare, count in zip(one.spare, counts, strict=True)]
        pooled = replace(
            one.examples, unlabelled=np.vstack([*own, one.strangers[: strangers * way]])
        )
        before, after = (auto(e, one.queries, settings)[0].mean() for e in (one.examples, pooled))
        gains.append(100 * (after - before))
    return f"{np.mean(gains):+.1f} ± {1.96 * np.std(gains) / len(gains) ** 0.5:.1f}"


def main() -> None:
    """Encode the datasets, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--test", type=Path, help="where queries come from, with the same classes")
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--way", type=int, default=5)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--pools", action="store_true", help="compare pools, and not heads")
    options = parser.parse_args()

    bundle, sets = Bundle.open(options.bundle), []
    with Chain(bundle) as chain, open_cache(bundle.cache) as cache:
        for path in filter(None, (options.dataset, options.test)):
            found = load_dataset(path).first(options.per_class)
            features = DatasetFeatures(chain, cache, found.reader.files(found.paths)).originals()
            named = bundle.reads_names
            names = name_vectors(chain, cache, list(found.classes)) if named else None
            sets.append(Examples(features, found.labels, names))

    def episodes(way: int, shot: int) -> list[Episode]:
        return [draw(sets[0], sets[-1], way, shot, seed) for seed in range(options.episodes)]

    rows, settings, classes = [], bundle.settings(), sets[0].labels.max() + 1
    for shot in options.shots:
        row = {"shots": str(shot)}
        if options.pools:  # Strangers need classes that are left out of the episode.
            for kind in ("balanced", "Dirichlet(0.5)", "half strangers", "only strangers"):
                way = min(options.way, classes // 2 if "strangers" in kind else classes)
                row[kind] = pool_gain(episodes(way, shot), kind, settings)
        else:
            row |= heads(episodes(min(options.way, classes), shot), settings)
        rows.append(row)
    print(markdown([Table(list(rows[0]), [list(row.values()) for row in rows])]))


if __name__ == "__main__":
    main()
