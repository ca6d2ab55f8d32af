"""Choosing the most accurate settings within a budget, and checking them on other images."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import cycle, product
from statistics import median

import numpy as np

from onesdaug import progress
from onesdaug.bench.timing import Repeats, repeat
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.bundle.tuned import TunedSettings, models_key, save_tuned
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.errors import InputError
from onesdaug.evaluation.accuracy import AccuracyRow, EvaluationPlan, evaluate
from onesdaug.evaluation.features import DatasetFeatures
from onesdaug.evaluation.variants import Variant, plain
from onesdaug.fewshot.vectors import unit
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.runtime.chain import Chain
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
Opener = Callable[[Bundle], AbstractContextManager[tuple[Chain, FeatureCache]]]
SEARCH_IMAGES = 300
_WEIGHTS = (0.3, 0.5, 0.7)
_GATES = (0.0, 0.05, 0.1, 0.15, 0.25, 1.0)
_SEARCH_EPISODES, _CHECK_EPISODES = 400, 2000
_DRIFT_IMAGES = 10
_TIMING = Repeats(least=3, most=25, seconds=0.3)


@dataclass(frozen=True)
class SearchGrid:
    """The values to try. Where a list is empty, a few usual ones and the recipe's own."""

    noise: Sequence[float] = ()
    steps: Sequence[int] = ()
    guidance: Sequence[float] = ()
    views: Sequence[int] = ()

    def view_counts(self, base: Settings) -> list[int]:
        """Return the numbers of views to try, in order and without 0."""
        return sorted(set(self.views or (1, 2, base.views)) - {0})

    def nearest(self, base: Settings) -> Settings:
        """Return `base`, with each value that the grid leaves out moved to the nearest in it."""
        # Steps of 0 leave the number to the noise level, so the most that are listed are nearest.
        wanted = base.model_dump() | {"steps": base.steps or max(self.steps, default=0)}
        moved = {
            name: min(values, key=lambda value: abs(value - wanted[name]))
            for name, values in vars(self).items()
            if values and getattr(base, name) not in values
        }
        return base.replace(**moved)

    def generators(self, base: Settings) -> Iterator[Settings]:
        """Yield `base` with each combination of noise level, steps and guidance."""
        for noise, steps, guidance in product(
            self.noise or sorted({0.5, 0.7, 1.0, base.noise}),
            self.steps or sorted({2, 4, base.steps}),
            self.guidance or sorted({1.0, base.guidance}),
        ):
            yield base.replace(noise=noise, steps=steps, guidance=guidance)


class Candidate(Schema):
    """One choice of bundle and settings, with its measured time and accuracy."""

    bundle: str
    settings: Settings
    ms: float
    """The mean time for a query, in milliseconds."""
    accuracy: float
    augmented: float
    drift: float | None
    """The mean cosine distance of a view's features from those that the recipe's settings give."""


class EncoderFigures(Schema):
    """One bundle without views, on the images of the search."""

    bundle: str
    encoder: str
    accuracy: float
    ms: float
    size_mib: float
    """The files that classifying without views loads."""


class NothingFitsError(InputError):
    """Every bundle is slower than the budget, even without views."""

    def __init__(self, encoders: list[EncoderFigures], budget_ms: float) -> None:
        super().__init__(
            f"No settings fit {budget_ms:g} ms: with no views a query takes "
            f"{min(one.ms for one in encoders):.3g} ms. Raise --budget-ms, or export a smaller "
            "--encoder."
        )
        self.encoders = encoders


class Tuning(Schema):
    """The result of tuning: every candidate searched, and the best one's held-out check."""

    dataset: str
    device: str
    budget_ms: float
    search_images: int
    held_out_images: int
    encoders: list[EncoderFigures]
    searched: list[Candidate]
    # The rest are on the held-out images.
    best: Candidate
    """The most accurate of the searched candidates that are within the budget."""
    plain: Candidate
    default: Candidate
    """The recipe's settings, as nearly as the grid has them."""
    gain: float
    """The gain of `best` over `plain`, in points. The intervals cover the choice of images."""
    gain_ci95: float
    gain_on_default: float
    gain_on_default_ci95: float
    helps: bool
    recommended: Candidate


def split(
    dataset: Dataset, shape: EpisodeShape, seed: int
) -> tuple[Dataset, Dataset, EpisodeShape]:
    """Return the images to search on, those held out, and an episode shape that both can give."""
    replace(shape, shot=2 * shape.shot, queries=2).check(dataset)
    size = max(shape.per_class, math.ceil(SEARCH_IMAGES / len(dataset.classes)))
    random, search, held = np.random.default_rng(seed), {}, {}
    for name, paths in dataset.classes.items():
        shuffled = [paths[i] for i in random.permutation(len(paths))]
        cut = min(size, len(paths) // 2)
        search[name], held[name] = shuffled[:cut], shuffled[cut : 5 * cut]
    queries = min(shape.queries, min(map(len, search.values())) - shape.shot)
    shape = replace(shape, queries=queries)
    return replace(dataset, classes=search), replace(dataset, classes=held), shape


def tune(
    bases: Sequence[tuple[Bundle, Settings]],
    dataset: Dataset,
    shape: EpisodeShape,
    budget_ms: float,
    grid: SearchGrid,
    opened: Opener,
) -> Tuning:
    """Find the most accurate settings within `budget_ms`, and check them on held-out images.

    `bases` are the bundles, each with the settings that its search starts from.
    """
    for _, base in bases:  # A bad value must not wait for hours of work on the good ones.
        _ = [*grid.generators(base), *(base.replace(views=n) for n in grid.view_counts(base))]
    search, held, shape = split(dataset, shape, bases[0][1].seed)
    searched: list[Candidate] = []
    encoders = []
    for bundle, base in bases:
        with opened(bundle) as (chain, cache):
            found = _Judge(chain, cache, search, shape).search(base, grid, budget_ms)
            files = chain.device.backend.files(bundle.manifest.graphs["encode"])
        searched += found
        encoders.append(
            EncoderFigures(
                **found[0].model_dump(include={"bundle", "accuracy", "ms"}),
                encoder=bundle.manifest.recipe.encoder.model,
                size_mib=sum(file.size for file in files) / 2**20,
            )
        )
    affordable = [one for one in searched if one.ms <= budget_ms]
    if not affordable:
        raise NothingFitsError(encoders, budget_ms)
    chosen = max(affordable, key=lambda one: (one.accuracy, -one.ms))
    bundle, base = next(pair for pair in bases if str(pair[0].folder) == chosen.bundle)
    usual = grid.nearest(base) if bundle.manifest.recipe.generates else base
    with opened(bundle) as (chain, cache):
        judge = _Judge(chain, cache, held, shape)
        (without, best), gain = judge.compare(base.replace(views=0), chosen.settings)
        (default, _), on_default = judge.compare(usual, chosen.settings)
        device = chain.device.backend.device
    assert gain.gain_images_ci95 is not None
    assert on_default.gain_images_ci95 is not None
    helps = gain.gain > gain.gain_images_ci95
    return Tuning(
        dataset=str(dataset.origin),
        device=device,
        budget_ms=budget_ms,
        search_images=len(search.paths),
        held_out_images=len(held.paths),
        encoders=encoders,
        searched=searched,
        best=best,
        plain=without,
        default=default,
        gain=gain.gain,
        gain_ci95=gain.gain_images_ci95,
        gain_on_default=on_default.gain,
        gain_on_default_ci95=on_default.gain_images_ci95,
        helps=helps,
        recommended=best if helps else without,
    )


def save_recommendation(found: Tuning, bundle: Bundle) -> None:
    """Store the recommended settings in the bundle that they were found for."""
    origin = found.model_dump(include={"dataset", "device", "budget_ms"})
    settings = found.recommended.settings
    save_tuned(bundle, TunedSettings(models=models_key(bundle), settings=settings, **origin))


def frontier(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the Pareto frontier: the candidates that are more accurate than every faster one."""
    kept: list[Candidate] = []
    for one in sorted(candidates, key=lambda one: (one.ms, -one.accuracy)):
        if not kept or one.accuracy > kept[-1].accuracy:
            kept.append(one)
    return kept


class _Judge:
    """Measures the accuracy and the time of settings, with one bundle on one set of images."""

    def __init__(
        self, chain: Chain, cache: FeatureCache, data: Dataset, shape: EpisodeShape
    ) -> None:
        self._chain, self._cache = chain, cache
        self._data, self._shape = data, shape
        timed = [paths[0] for paths in data.classes.values()][:5]
        self._images = cycle([data.reader.load(path) for path in timed])
        self._times: dict[Settings, float] = {}
        few = [path for paths in data.classes.values() for path in paths[:2]][:_DRIFT_IMAGES]
        self._few = DatasetFeatures(chain, cache, data.reader.files(few))

    def search(self, base: Settings, grid: SearchGrid, budget_ms: float) -> list[Candidate]:
        """Return the candidate without views, and then any with them, if the first leaves time."""
        found = self._scored([plain(base.replace(views=0))], _SEARCH_EPISODES)[0]
        if not self._chain.bundle.manifest.recipe.generates or found[0].ms > budget_ms:
            return found
        schedule = self._chain.view_generator.schedule
        distinct = {(schedule.plan(one), one.guidance): one for one in grid.generators(base)}
        for number, one in enumerate(distinct.values(), 1):
            variants = [
                _variant(one.replace(views=views, original_weight=weight, gate=gate))
                for views, weight, gate in product(grid.view_counts(base), _WEIGHTS, _GATES)
            ]
            scored = self._scored(variants, _SEARCH_EPISODES)[0]
            log.info(
                f"{number}/{len(distinct)}: noise {one.noise:g}, {len(schedule.plan(one).steps)} "
                f"steps, guidance {one.guidance:g}: up to {max(c.accuracy for c in scored):.1f}%"
            )
            found += scored
        return found

    def compare(self, first: Settings, second: Settings) -> tuple[list[Candidate], AccuracyRow]:
        variants = [_variant(first), _variant(second)]
        candidates, rows = self._scored(variants, _CHECK_EPISODES, over_images=True)
        return candidates, rows[1]

    def _scored(
        self, variants: list[Variant], episodes: int, *, over_images: bool = False
    ) -> tuple[list[Candidate], list[AccuracyRow]]:
        plan = EvaluationPlan(self._data, self._shape, variants, episodes, over_images=over_images)
        rows = evaluate(plan, self._chain, self._cache).rows
        progress.update("timing")
        candidates = [
            Candidate(
                bundle=str(self._chain.bundle.folder),
                settings=one.settings,
                ms=self._ms(self._chain.bundle.settings(views=0))
                + (row.augmented and row.augmented / 100 * self._ms(one.settings)),
                accuracy=row.accuracy,
                augmented=row.augmented,
                drift=self._drift(one.settings) if one.settings.views else None,
            )
            for one, row in zip(variants, rows, strict=True)
        ]
        return candidates, rows

    def _drift(self, settings: Settings) -> float:
        """Return the mean cosine distance between views from these settings and from the recipe's.

        Both views of an image start from the same warp and the same noise.
        """
        usual, rows = self._chain.bundle.settings(seed=settings.seed), range(len(self._few.digests))
        with progress.hidden():
            ours, theirs = (
                unit(self._few.generated(rows, one.replace(views=1))) for one in (settings, usual)
            )
        return float(np.square(ours - theirs).sum(-1).mean() / 2)

    def _ms(self, settings: Settings) -> float:
        """Time one image alone, in milliseconds: its views if it has any, or else the original."""
        settings = settings.replace(original_weight=0.5, gate=1.0)

        def run() -> object:
            skip = min(settings.views, 1)
            return list(self._chain.embed([next(self._images)], settings, skip=skip))

        if settings not in self._times:
            repeat(run, Repeats(least=2, most=2, seconds=0))  # A GPU records on its second run.
            self._times[settings] = 1000 * median(repeat(run, _TIMING))
        return self._times[settings]


def _variant(settings: Settings) -> Variant:
    return Variant("", "generator", settings, settings.views, settings.views)
