"""What a teacher gives its student: merged features of a pool, and a measure to be held to."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from onesdaug import progress
from onesdaug.bench.timing import Repeats, repeat
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.classifier import head_of
from onesdaug.classifier.feature_cache import FeatureCache
from onesdaug.evaluation.accuracy import EvaluationPlan
from onesdaug.evaluation.features import DatasetFeatures, name_vectors
from onesdaug.evaluation.intervals import EpisodeTally
from onesdaug.evaluation.scoring import EpisodeScorer, view_source
from onesdaug.evaluation.variants import Variant
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.vectors import unit
from onesdaug.inputs.images.decoding import ImageFile
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.cluster import Workers
from onesdaug.runtime.denoiser import denoising_tflop
from onesdaug.runtime.schedule import Schedule
from onesdaug.schema import Schema

_CHUNK = 512
_TIMING = Repeats(least=3, most=200, seconds=1)


class ComparedRow(Schema):
    """One classifier's accuracy on the validation episodes, in percent, and its cost a query."""

    name: str
    accuracy: float
    ci95: float
    gain: float
    """Over the first row, which is the student before it was taught."""
    gain_ci95: float
    tflop: float | None
    ms: float | None


@dataclass(frozen=True)
class ComparedModel:
    """A classifier as the features that it gives the validation images, and what they cost."""

    name: str
    head: Head
    features: np.ndarray
    """(images, 1 + views, width)."""
    names: np.ndarray | None = None
    tflop: float | None = None
    ms: float | None = None


@dataclass(frozen=True)
class RunningBundle:
    """A bundle on its workers, with the settings that it is run at and its cache of features."""

    workers: Workers
    settings: Settings
    cache: FeatureCache

    def features(self, files: Sequence[ImageFile]) -> np.ndarray:
        """Return (images, 1 + views, width)."""
        found = DatasetFeatures(self.workers, self.cache, files)
        originals = found.originals()
        if not self.settings.views:
            return originals
        return np.concatenate([originals, found.generated(range(len(files)), self.settings)], 1)

    def targets(self, files: Sequence[ImageFile]) -> np.ndarray:
        """Return (images, width): the features as the head merges them, in a temporary file."""
        bundle = self.workers.bundle
        head = head_of(bundle, self.settings)
        with tempfile.TemporaryFile() as file:
            table = np.memmap(file, np.float32, "w+", 0, (len(files), bundle.width))
        for start in range(0, len(files), _CHUNK):
            progress.update("running the teacher", start, len(files))
            with progress.hidden():
                features = self.features(files[start : start + _CHUNK])
            # Prototypes average the features as they are, and every other head at length 1.
            as_they_are = self.settings.head == "prototype"
            table[start : start + _CHUNK] = head.merge(features if as_they_are else unit(features))
        return table

    @progress.hidden()
    def seconds_for(self, files: Sequence[ImageFile]) -> float:
        """Return the time that `targets` should take, from that of a few images, which it keeps."""
        began, done = time.monotonic(), 1
        self.features(files[-1:])  # This loads the graphs.
        loaded = time.monotonic()
        while done < len(files) and (done == 1 or time.monotonic() - loaded < 2) and done < _CHUNK:
            self.features(files[-2 * done : -done])
            done = min(2 * done, len(files))
        return loaded - began + (time.monotonic() - loaded) / max(done - 1, 1) * (len(files) - done)

    def encode_validation(self, name: str, plan: EvaluationPlan) -> ComparedModel:
        """Encode the plan's images, and time one query if the bundle runs in this process."""
        workers, settings, data = self.workers, self.settings, plan.dataset
        head, names, ms = head_of(workers.bundle, settings), None, None
        features = self.features(data.reader.files(data.paths))
        if head.uses_names and settings.names and workers.bundle.reads_names:
            names = name_vectors(workers, self.cache, list(data.classes))
        if isinstance(workers, Chain):
            image = data.reader.load(data.paths[0])
            times = repeat(lambda: list(workers.embed([image], settings)), _TIMING)
            ms = 1000 * median(times)
        return ComparedModel(name, head, features, names, query_tflop(workers.bundle, settings), ms)


def query_tflop(bundle: Bundle, settings: Settings) -> float:
    """Return the arithmetic of one query with all its views, apart from any upscaling."""
    graphs, tables = bundle.manifest.graphs, bundle.manifest.tables
    if not (settings.views and tables):
        return graphs["encode"].tflop
    view = sum(graphs[name].tflop for name in ("perturb", "decode", "encode"))
    view += denoising_tflop(graphs, Schedule.from_tables(bundle.arrays(tables)).plan(settings))
    return graphs["encode"].tflop + graphs["condition"].tflop + settings.views * view


def compare(models: Sequence[ComparedModel], plan: EvaluationPlan) -> list[ComparedRow]:
    """Score each model on the same episodes."""
    shape, counts = plan.shape, []
    for one in models:
        views = one.features.shape[1] - 1
        variant = Variant(one.name, "generator", plan.settings, views, views)
        generated = {view_source(variant): one.features[:, 1:]}
        scorer, right = EpisodeScorer(one.head, one.features[:, :1], generated, shape.shot), []
        for chunk in plan.chunks():
            classes = plan.dataset.labels[chunk[:, :, 0, 0]]
            (found,) = scorer.answers(
                [variant], chunk, None if one.names is None else one.names[classes]
            )
            right.append((found.classes == np.arange(shape.way)[:, None]).sum((1, 2)))
        counts.append(np.concatenate(right))

    def percent(values: np.ndarray, *names: str) -> dict[str, float]:
        (tally := EpisodeTally()).add(values)
        return dict(zip(names, tally.percent(shape.way * shape.queries), strict=True))

    return [
        ComparedRow(
            name=one.name,
            tflop=one.tflop,
            ms=one.ms,
            **percent(own, "accuracy", "ci95") | percent(own - counts[0], "gain", "gain_ci95"),
        )
        for one, own in zip(models, counts, strict=True)
    ]
