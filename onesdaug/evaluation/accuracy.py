"""Measuring a bundle's accuracy on a dataset's episodes, and each variant's gain from views."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.classifier import head_of
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.errors import InputError
from onesdaug.evaluation.features import DatasetFeatures, name_vectors
from onesdaug.evaluation.intervals import EpisodeTally, ImageTally
from onesdaug.evaluation.scoring import EpisodeScorer, view_source
from onesdaug.evaluation.variants import Origin, TableRequest, Variant
from onesdaug.files import key_of
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.images.light import EXAMPLES_A_CLASS
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from onesdaug.runtime.cluster import Workers, open_workers
from onesdaug.runtime.shared import DeviceOptions
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
QUERIES = 15_000
"""The total number of queries to score, unless the number of episodes is given."""
_IMAGES_AT_ONCE = 800
_UNLABELLED_EPISODES = 100
"""The most episodes by default with unlabelled images, which take up to a second in each."""


class AccuracyRow(Schema):
    """One variant's accuracy and its gain over the first row, in percent.

    Each `ci95` is half the width of a 95% confidence interval.
    """

    name: str
    support_views: int
    query_views: int
    accuracy: float
    ci95: float
    gain: float
    gain_ci95: float
    gain_images_ci95: float | None
    """The gain's interval when the choice of images is counted too."""
    augmented: float
    """The share of the queries that got views."""


class GainSplit(Schema):
    """How a vote of the original and one view changes the risk on query-prototype pairs."""

    plain_risk: float
    accuracy_gap: float
    accuracy_gap_ci95: float
    diversity: float
    diversity_ci95: float
    risk_change: float
    risk_change_ci95: float


class Accuracy(Schema):
    """The result of an evaluation: a row for each variant, and how they were measured."""

    dataset: str
    classes: int
    images: int
    """The number of images that the episodes use."""
    data_digest: str
    """A hash of those images' bytes and their grouping into classes, in order."""
    way: int
    shot: int
    queries: int
    episodes: int
    head: str
    chosen: dict[str, int]
    """For the auto head: in how many episodes it chose each head and strength."""
    unlabelled: int
    """The number of unlabelled images."""
    backend: str
    device: str
    precision: str
    weights: str
    random_graphs: tuple[str, ...]
    settings: Settings
    computed: int
    rows: list[AccuracyRow]
    split: GainSplit | None


@dataclass(frozen=True)
class EvaluationPlan:
    """The episodes and variants to score. It refuses episodes that the dataset cannot give."""

    dataset: Dataset
    shape: EpisodeShape
    variants: Sequence[Variant]
    """The rows to score. Gains are measured against the first."""
    episodes: int | None = None
    split: Origin | None = None
    """The kind of views whose gain is to be split into accuracy gap and diversity, if any."""
    over_images: bool = True
    """Whether to find each gain's interval over images too, which takes a little longer."""
    unlabelled: Sequence[Path] = ()

    def __post_init__(self) -> None:
        self.shape.check(self.dataset, self.spares)

    @property
    def settings(self) -> Settings:
        """The first variant's settings, which give the seed and the head."""
        return self.variants[0].settings

    @property
    def count(self) -> int:
        """The number of episodes: as given, or enough to make `QUERIES` queries."""
        usual = math.ceil(QUERIES / (self.shape.way * self.shape.queries))
        return self.episodes or (min(usual, _UNLABELLED_EPISODES) if self.unlabelled else usual)

    @property
    def scored(self) -> list[Variant]:
        """The variants, followed by one that uses the first view alone if the split needs it."""
        alone = self.settings.replace(original_weight=0.0, gate=1.0)
        return [*self.variants, *([Variant("", self.split, alone, 1, 1)] if self.split else [])]

    @property
    def spares(self) -> int:
        """The number of other real images to draw for each image, as its oracle views."""
        return max((one.views for one in self.scored if one.origin == "oracle"), default=0)

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield the episodes, stacked a few at a time. They are the same on every call."""
        drawn = draw_episodes(self.dataset, self.shape, [self.settings.seed], self.spares)
        limited = islice(drawn, self.count)
        size = math.ceil(_IMAGES_AT_ONCE / (self.shape.way * self.shape.per_class))
        while chunk := list(islice(limited, size)):
            yield np.stack(chunk)


def evaluate(plan: EvaluationPlan, workers: Workers, cache: FeatureCache) -> Accuracy:
    """Score every variant of the plan on the same episodes, computing any uncached features."""
    head, shape = head_of(workers.bundle, plan.settings), plan.shape
    head.check_installed()
    head.check_learns(
        "To try its encoder on other episodes, add --head prototype or --head logistic."
    )
    used, in_episode = _images_used(plan)
    rows = np.cumsum(used) - 1
    paths = [path for path, wanted in zip(plan.dataset.paths, used, strict=True) if wanted]
    features = DatasetFeatures(workers, cache, plan.dataset.reader.files(paths))
    if copies := _copies(features.digests):
        log.warning(
            f"{len(copies)} images are copies of others, such as {paths[copies[0][1]]} of "
            f"{paths[copies[0][0]]}. A query may meet itself as a support, which inflates accuracy."
        )
    originals = features.originals()  # First, so that a bad image is found before the long work.
    views = _views(plan.scored, features, rows[in_episode].tolist())
    pool = _pool(plan, features, workers, cache) if plan.unlabelled else None
    light = None
    if any(one.origin == "light" for one in plan.variants):
        first = min(shape.shot, EXAMPLES_A_CLASS)
        owners = {row for chunk in plan.chunks() for row in chunk[:, :, :first, 0].ravel()}
        light = features.light(rows[sorted(owners)].tolist())
    scorer, names = EpisodeScorer(head, originals, views, shape.shot, pool, light), None
    if head.uses_names and plan.settings.names and workers.bundle.reads_names:
        names = name_vectors(workers, cache, list(plan.dataset.classes))

    tallies: dict[tuple[str, int], EpisodeTally] = defaultdict(EpisodeTally)
    truth, done, scored = np.arange(shape.way)[:, None], 0, plan.scored
    augmented = np.zeros(len(scored), int)
    by_image = [ImageTally(len(paths)) for _ in plan.variants[1:] if plan.over_images]
    for chunk in plan.chunks():
        progress.update("scoring", done, plan.count)
        classes = plan.dataset.labels[chunk[:, :, 0, 0]]
        answered = scorer.answers(scored, rows[chunk], None if names is None else names[classes])
        answers = [one.classes for one in answered]
        augmented += [one.augmented for one in answered]
        for found, tally in zip(answers[1:], by_image, strict=False):
            tally.add(rows[chunk[..., 0]], (found == truth).astype(int) - (answers[0] == truth))
        right = [(found == truth).sum((1, 2)) for found in answers]
        for index, counts in enumerate(right):
            tallies["accuracy", index].add(counts)
            tallies["gain", index].add(counts - right[0])
        if plan.split:
            # A changed answer flips two of a query's `way` decisions, so E[fy] and E[fg] are each
            # 1 - 4 / way times a share of the queries. These counts are in halves of 1 / way.
            gap, diversity = 2 * (right[0] - right[-1]), -(answers[0] != answers[-1]).sum((1, 2))
            terms = {"accuracy_gap": gap, "diversity": diversity, "risk_change": gap + diversity}
            for name, counts in terms.items():
                tallies[name, 0].add(counts)
        done += len(chunk)

    def figures(name: str, index: int, of: int, interval: str | None = None) -> dict[str, float]:
        names = (name, interval or f"{name}_ci95")
        return dict(zip(names, tallies[name, index].percent(of), strict=True))

    queries = shape.way * shape.queries
    table = [
        AccuracyRow(
            name=one.name,
            support_views=one.support_views,
            query_views=one.query_views,
            gain_images_ci95=by_image[index - 1].percent() if index and by_image else None,
            augmented=100 * augmented[index] / (plan.count * queries),
            **figures("accuracy", index, queries, "ci95") | figures("gain", index, queries),
        )
        for index, one in enumerate(plan.variants)
    ]
    split = None
    if plan.split:
        parts = [figures(name, 0, 2 * shape.way * queries) for name in terms]
        plain_risk = 2 * (100 - table[0].accuracy) / shape.way
        split = GainSplit(plain_risk=plain_risk, **parts[0], **parts[1], **parts[2])
    return Accuracy(
        dataset=str(plan.dataset.origin),
        classes=len(plan.dataset.classes),
        images=len(paths),
        data_digest=key_of([d.hex() for d in features.digests], plan.dataset.labels[used].tolist()),
        **vars(shape),
        episodes=plan.count,
        head=head.name,
        chosen=dict(scorer.chosen.most_common()),
        unlabelled=0 if pool is None else len(pool),
        backend=workers.run_info.backend,
        device=workers.run_info.device,
        precision=workers.run_info.precision(
            views=any(row.support_views + row.query_views for row in table)
        ),
        weights=workers.bundle.manifest.weights,
        random_graphs=workers.bundle.manifest.random_graphs,
        settings=plan.settings,
        computed=features.computed,
        rows=table,
        split=split,
    )


def _pool(
    plan: EvaluationPlan, labelled: DatasetFeatures, workers: Workers, cache: FeatureCache
) -> np.ndarray:
    """Return the unlabelled images' features, each once, as an enrolment would hold them."""
    pool = DatasetFeatures(workers, cache, plan.dataset.reader.files(plan.unlabelled))
    if shared := set(pool.digests) & set(labelled.digests):
        log.warning(
            f"{len(shared):,} unlabelled images are in the episodes too. A query is then in its "
            "own pool, which inflates the gain. Give other images as --unlabelled."
        )
    return np.unique(pool.originals()[:, 0], axis=0)


def _images_used(plan: EvaluationPlan) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of the images: those used at all, and those used as a support or a query."""
    used, in_episode = np.zeros((2, len(plan.dataset.paths)), bool)
    for chunk in plan.chunks():
        used[chunk], in_episode[chunk[..., 0]] = True, True
        if in_episode.all():
            break
    return used, in_episode


def _copies(digests: Sequence[bytes]) -> list[tuple[int, int]]:
    first: dict[bytes, int] = {}
    return [(first[d], row) for row, d in enumerate(digests) if first.setdefault(d, row) != row]


def _views(
    variants: Sequence[Variant], features: DatasetFeatures, wanted: Sequence[int]
) -> dict[Hashable, np.ndarray]:
    most = {view_source(one): one for one in sorted(variants, key=lambda one: one.views)}
    make = {"generator": features.generated, "classical": features.classical}
    return {
        source: make[one.origin](wanted, one.settings.replace(views=one.views))
        for source, one in most.items()
        if one.views and one.origin in make
    }


def evaluate_views(
    bundle: Bundle,
    settings: Settings,
    dataset: Dataset,
    shape: EpisodeShape,
    table: TableRequest,
    *,
    episodes: int | None,
    unlabelled: Sequence[Path] = (),
    cache: Path,
    run: DeviceOptions,
) -> Accuracy:
    """Score every row of the table on the same episodes, keeping the features in `cache`."""
    generates = bundle.manifest.recipe.generates
    rows = table.variants(settings, generates=generates)
    split = table.views_from if table.split_gain else None
    plan = EvaluationPlan(dataset, shape, rows, episodes, split, unlabelled=unlabelled)
    if not generates and any(row.views and row.origin == "generator" for row in plan.scored):
        raise InputError(
            f"The bundle at {bundle.folder} has no generator, so it cannot make views. Add "
            "--views-from light, classical or oracle, or export without `--generator none`."
        )
    for row in plan.scored:
        bundle.check_trained(row.settings.replace(views=row.views * (row.origin == "generator")))
    with open_workers(bundle, run) as workers, FeatureCache(cache) as stored:
        if table.ablations and not generates:
            log.info("This bundle has no generator, so the rows that need one are left out.")
        return evaluate(plan, workers, stored)
