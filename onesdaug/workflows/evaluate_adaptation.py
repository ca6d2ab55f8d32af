"""Measuring adaptation against the frozen encoder, as `onesdaug eval --pool` does."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, require
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.options import ReadOptions
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.progress import Progress
from onesdaug.train.adapt.plan import Method, Pool, load_pool, make_plan
from onesdaug.workflows.running import RunOptions
from onesdaug.workflows.torch_setup import prefer_huge_pages, start_torch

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
    how: ReadOptions,
    run: RunOptions,
    progress: Progress,
) -> dict[str, Any]:
    """Adapt to each episode by each method, and return the command's JSON document."""
    if odd := set(methods) - set(get_args(Method)):
        raise InputError(f"--adapt takes {', '.join(get_args(Method))} (got {min(odd)!r}).")
    plans = [make_plan(method=method, **training) for method in dict.fromkeys(methods)]
    if pool is None and any(plan.pool_count for plan in plans):
        raise InputError("Adaptation needs other images to learn from. Give --pool DIR.")
    shape.check(dataset)
    others = load_pool(pool, plans[0], how, progress) if pool else Pool([])
    if shared := set(map(os.path.realpath, others.paths)) & set(
        map(os.path.realpath, dataset.paths)
    ):
        progress.warn(f"{len(shared)} images are in the pool too, so it trains on some queries.")
    require("export", "Adapting")
    require("logistic", "Adapting")
    prefer_huge_pages()
    start_torch(progress)
    from onesdaug.evaluation.adaptation import Comparison
    from onesdaug.train.adapt.adaptation import FineTuner, encoder_of
    from onesdaug.train.adapt.inputs import LoadedGenerator
    from onesdaug.train.loop import choose_device

    place = choose_device(device, progress)
    adapter = FineTuner(encoder_of(bundle), others, place, progress, how.bit_depth)
    with ExitStack() as stack:
        generator = None
        if settings.views:
            generator = LoadedGenerator(
                stack.enter_context(run.open_chain(bundle, progress)), settings
            )
        comparison = Comparison(dataset, shape, episodes, settings.seed, plans, generator)
        key = [bundle.encoder_key, place.type]
        rows, computed = comparison.run(adapter, key, cache / "adapted", progress)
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
