"""Measuring adaptation against the frozen encoder, as `onesdaug eval --pool` does."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.feature_cache import ADAPTED
from onesdaug.errors import InputError, require
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.models.torch_setup import prefer_huge_pages, start_torch
from onesdaug.runtime.shared import DeviceOptions
from onesdaug.train.adapt.plan import Method, Pool, load_pool, make_plan

log = logging.getLogger(__name__)
EPISODES = 30


def evaluate_adaptation(
    bundle: Bundle,
    settings: Settings,
    dataset: Dataset,
    shape: EpisodeShape,
    *,
    episodes: int,
    pool: Path | None,
    methods: Sequence[str],
    training: dict[str, Any],
    device: str,
    cache: Path,
    reader: Reader,
    run: DeviceOptions,
) -> dict[str, Any]:
    """Adapt to each episode by each method, and return the command's JSON document."""
    if odd := set(methods) - set(get_args(Method)):
        raise InputError(f"--adapt takes {', '.join(get_args(Method))} (got {min(odd)!r}).")
    plans = [make_plan(method=method, **training) for method in dict.fromkeys(methods)]
    if pool is None and any(plan.pool_count for plan in plans):
        raise InputError("Adaptation needs other images to learn from. Give --pool DIR.")
    shape.check(dataset)
    others = load_pool(pool, plans[0], reader) if pool else Pool([], reader=reader)
    if shared := set(map(os.path.realpath, others.paths)) & set(
        map(os.path.realpath, dataset.paths)
    ):
        log.warning(f"{len(shared)} images are in the pool too, so it trains on some queries.")
    require("export", "Adapting")
    require("logistic", "Adapting")
    prefer_huge_pages()
    start_torch()
    from onesdaug.train.adapt.batches import LoadedGenerator
    from onesdaug.train.adapt.comparison import Comparison
    from onesdaug.train.adapt.fine_tuner import FineTuner, encoder_of
    from onesdaug.train.loop import choose_device

    place = choose_device(device)
    adapter = FineTuner(encoder_of(bundle), others, place)
    with ExitStack() as stack:
        generator = None
        if settings.views:
            generator = LoadedGenerator(stack.enter_context(run.open(bundle)), settings)
        comparison = Comparison(dataset, shape, episodes, settings.seed, plans, generator)
        key = [bundle.encoder_key, place.type]
        rows, computed = comparison.run(adapter, key, cache / ADAPTED)
    return {
        "dataset": str(dataset.origin),
        "pool": pool and str(pool),
        "pool_images": len(others.paths),
        **vars(shape),
        "episodes": episodes,
        "backend": f"torch-{place.type}",
        "settings": settings.model_dump(),
        "plan": plans[0].model_dump(exclude={"method", "seed", "keep_pool"}),
        "computed": computed,
        "rows": [row.model_dump() for row in rows],
    }
