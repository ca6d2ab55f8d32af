"""`onesdaug eval --pool`: adaptation to each episode, against the frozen encoder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

from onesdaug.bundle import Bundle
from onesdaug.cli.adapt_options import Method
from onesdaug.cli.display import quieten_model_libraries
from onesdaug.cli.pages import Table
from onesdaug.errors import InputError, require
from onesdaug.progress import Progress
from onesdaug.recipe import Settings
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.datasets import Dataset
from onesdaug.runtime.sampling import Shape
from onesdaug.train.adapt.plan import Pool, load_pool, make_plan

EPISODES = 30


def compare(
    bundle: Bundle,
    settings: Settings,
    dataset: Dataset,
    shape: Shape,
    *,
    episodes: int,
    pool: Path | None,
    methods: Sequence[str],
    training: dict[str, Any],
    device: str,
    cache: Path,
    open_chain: Callable[[], Chain],
    progress: Progress,
) -> dict[str, Any]:
    if odd := set(methods) - set(get_args(Method)):
        raise InputError(f"--adapt takes {', '.join(get_args(Method))} (got {min(odd)!r}).")
    plans = [make_plan(method=method, **training) for method in dict.fromkeys(methods)]
    if pool is None and any(plan.pool_count for plan in plans):
        raise InputError("Adaptation needs other images to learn from. Give --pool DIR.")
    shape.check(dataset)
    others = load_pool(pool, plans[0]) if pool else Pool([])
    if shared := set(map(os.path.realpath, others.paths)) & set(
        map(os.path.realpath, dataset.paths)
    ):
        progress.warn(f"{len(shared)} images are in the pool too, so it trains on some queries.")
    require("export", "Adapting")
    require("logistic", "Adapting")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As in `train`.
    progress.update("starting torch")
    quieten_model_libraries()
    from onesdaug.train.adapt.adaptation import Adapter, encoder_of
    from onesdaug.train.adapt.comparison import Comparison
    from onesdaug.train.adapt.inputs import Generator
    from onesdaug.train.fewshot.loop import choose_device

    place = choose_device(device, progress)
    adapter = Adapter(encoder_of(bundle), others, place, progress)
    with ExitStack() as stack:
        generator = None
        if settings.views:
            generator = Generator(stack.enter_context(open_chain()), settings)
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


def page(found: dict[str, Any]) -> Iterator[str | Table]:
    yield (
        "{way}-way {shot}-shot, {episodes} episodes of {dataset}, with {pool_images:,} pool "
        "images, on {backend}."
    ).format(**found)
    yield Table(
        ["", "support views", "query views", "accuracy", "gain"],
        [
            [
                *(str(row[name]) for name in ("name", "support_views", "query_views")),
                f"{row['accuracy']:.2f} ± {row['ci95']:.2f}",
                f"{row['gain']:+.2f} ± {row['gain_ci95']:.2f}" if number else "",
            ]
            for number, row in enumerate(found["rows"])
        ],
    )
    yield "In percent, with 95% intervals over episodes. A gain is paired with the first row."
