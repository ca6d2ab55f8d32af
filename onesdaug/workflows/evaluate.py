"""Measuring accuracy with and without views, as `onesdaug eval` does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.evaluation.accuracy import Accuracy, EvaluationPlan, evaluate
from onesdaug.evaluation.cache import open_cache
from onesdaug.evaluation.variants import TableRequest
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.progress import Progress
from onesdaug.workflows.running import RunOptions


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
    run: RunOptions,
    progress: Progress,
) -> Accuracy:
    """Score every row of the table on the same episodes, keeping the features in `cache`."""
    generates = bundle.manifest.recipe.generates
    rows = table.variants(settings, generates=generates)
    split = table.views_from if table.split_gain else None
    plan = EvaluationPlan(dataset, shape, rows, episodes, split, unlabelled=unlabelled)
    if not generates and any(row.views and row.origin == "generator" for row in plan.scored):
        raise InputError(
            f"The bundle at {bundle.folder} has no generator, so it cannot make views. Add "
            "--views-from classical or oracle, or export without `--generator none`."
        )
    for row in plan.scored:
        bundle.check_trained(row.settings.replace(views=row.views * (row.origin == "generator")))
    with run.open_workers(bundle, progress) as workers, open_cache(cache) as stored:
        if table.ablations and not generates:
            progress.note("This bundle has no generator, so the rows that need one are left out.")
        return evaluate(plan, workers, stored, progress)
