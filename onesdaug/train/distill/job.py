"""Teaching an encoder to give a bundle's merged features, and exporting it as a bundle."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onesdaug.bundle import Bundle, workspace
from onesdaug.bundle.manifest import EIGHT_BITS, Precision, Target
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.bundle.settings import Settings
from onesdaug.classifier.classifier import head_of
from onesdaug.classifier.feature_cache import FeatureCache, cache_folder
from onesdaug.engines.build import Flavour
from onesdaug.engines.table import choose_precision
from onesdaug.errors import InputError, require
from onesdaug.evaluation.accuracy import EvaluationPlan
from onesdaug.evaluation.variants import plain
from onesdaug.export.job import builder_for, export_bundle
from onesdaug.inputs.datasets import Dataset, unlabelled_images
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.inputs.sampling import EpisodeShape
from onesdaug.models.torch_setup import prefer_huge_pages, start_torch
from onesdaug.reports.pages import Table
from onesdaug.runtime.cluster import open_workers
from onesdaug.runtime.shared import DeviceOptions
from onesdaug.schema import Schema
from onesdaug.train.distill.plan import SMALL_POOL, DistillationPlan, split_pool
from onesdaug.train.distill.teacher import ComparedRow, RunningBundle, compare, query_tflop
from onesdaug.train.output import check_own_folder, keeping_weights

log = logging.getLogger(__name__)
_LEAST_RISE = 1.0
"""The points of agreement that a student must gain to count as having learnt."""


class DistillationResult(Schema):
    """The JSON document of `onesdaug distill`, less its warnings. Agreements are in percent."""

    bundle: str
    target: str
    plan: DistillationPlan
    settings: Settings
    pool_images: int
    held_out_images: int
    agreement: float
    start_agreement: float
    tflop: float
    teacher_tflop: float
    validation: list[ComparedRow]
    """The plain encoder first, and the student last. Empty without validation images."""

    def warnings(self) -> list[str]:
        """Return the reasons to doubt the student, each with a remedy."""
        found, remedy = [], "Give a larger pool, of images like those that it will classify"
        remedy += "." if self.plan.into == "map" else ", more --epochs or another --rate."
        if self.validation:
            student = self.validation[-1]
            if student.gain <= student.gain_ci95:
                found.append(
                    "The student is no better than the encoder that it started from: "
                    f"{student.gain:+.2f} ± {student.gain_ci95:.2f} points. {remedy}"
                )
        elif self.agreement < self.start_agreement + _LEAST_RISE:
            found.append(
                f"The student is hardly closer to its teacher than when it started. {remedy}"
            )
        if self.pool_images + self.held_out_images < SMALL_POOL:
            found.append(
                f"With only {self.held_out_images} images held out, the agreement is rough, and so "
                f"small a pool teaches little. Give {SMALL_POOL} images or more."
            )
        return found


def page(found: DistillationResult) -> Iterator[str | Table]:
    """Lay out the agreement, the cost and any accuracies."""
    yield (
        f"The student learnt from {found.pool_images:,} images. On {found.held_out_images:,} "
        f"others, it tells the teacher's clusters apart from one example {found.agreement:.1f}% of "
        f"the time, and the plain encoder {found.start_agreement:.1f}%.\nA query costs "
        f"{found.tflop:.3g} TFLOP, and with the teacher {found.teacher_tflop:.3g}."
    )
    if not found.validation:
        yield "Agreement holds only for images like the pool's. --validation measures accuracy."
        return
    yield Table(
        ["", "accuracy", "gain", "TFLOP", "ms a query"],
        [
            [
                row.name,
                f"{row.accuracy:.2f} ± {row.ci95:.2f}",
                f"{row.gain:+.2f} ± {row.gain_ci95:.2f}" if number else "",
                *("" if cost is None else f"{cost:.3g}" for cost in (row.tflop, row.ms)),
            ]
            for number, row in enumerate(found.validation)
        ],
    )
    yield "In percent, with 95% intervals over the same episodes of the validation images."


@dataclass(frozen=True)
class StudentBundle:
    """Where and how the student is exported. The fields are options of `export`."""

    folder: Path
    target: Target | None = None
    """The teacher's, if it is None."""
    precision: Precision | None = None
    samples: Path | None = None
    tensorrt: Flavour = "auto"
    gpu: str | None = None


def distill(
    pool: Path,
    teacher: Bundle,
    out: StudentBundle,
    plan: DistillationPlan,
    changes: Mapping[str, object],
    run: DeviceOptions,
    *,
    validation: Dataset | None = None,
    shape: EpisodeShape | None = None,
    episode_count: int | None = None,
    reader: Reader = DEFAULT_READER,
    cache: Path | None = None,
    device: str = "auto",
) -> DistillationResult:
    """Teach a student on the images of `pool`, export it, and measure it.

    A run that was interrupted resumes, and one that has finished is only exported and measured.
    """
    settings = teacher.settings(changes, gate=1.0)
    plan = _checked(plan, teacher, settings, out.folder)
    out = _checked_export(out, teacher, pool)
    episodes = None
    if validation:
        shape = _fitting(shape or EpisodeShape(), validation)
        episodes = EvaluationPlan(validation, shape, [plain(settings)], episode_count)
        head_of(teacher, settings).check_installed()
    paths = list(unlabelled_images(pool, reader))
    training, held_out = split_pool(paths, pool)
    if validation and (
        shared := {p.resolve() for p in validation.paths} & {p.resolve() for p in training}
    ):
        log.warning(
            f"{len(shared):,} validation images are in the pool too, which flatters the student. "
            "Give other images as --validation."
        )
    prefer_huge_pages()
    start_torch()
    from onesdaug.train.distill.teaching import Distillation

    with (
        workspace.editing(out.folder),
        open_workers(teacher, run) as workers,
        cache_folder(teacher, cache) as folder,
        FeatureCache(folder) as stored,
    ):
        running = RunningBundle(workers, settings, stored)
        distillation = Distillation(running, plan, device, reader)
        entered = [distillation.untaught(episodes.dataset.paths)] if episodes else []
        record = distillation.teach(training, held_out, out.folder)
        if episodes and settings.views and plan.encoder:
            alone = replace(running, settings=settings.replace(views=0))
            entered.append(alone.encode_validation("teacher, no views", episodes))
        if episodes:
            entered.append(running.encode_validation("teacher", episodes))
    del distillation  # Export loads its own copy of the student.

    rows: list[ComparedRow] = []
    with keeping_weights(
        f"The student's weights are kept in {out.folder}, so this command will not train again, "
        "even for another --target or --precision."
    ):
        student = _export(teacher, settings, out, reader)
        if episodes:
            with (
                run.open(student) as chain,
                cache_folder(student, cache) as folder,
                FeatureCache(folder) as stored,
            ):
                running = RunningBundle(chain, student.settings(), stored)
                entered.append(running.encode_validation("student", episodes))
            rows = compare(entered, episodes)
    return DistillationResult(
        bundle=str(out.folder),
        target=student.manifest.target,
        plan=plan,
        settings=settings,
        pool_images=len(training),
        held_out_images=len(held_out),
        agreement=record.agreement,
        start_agreement=record.start_agreement,
        tflop=query_tflop(student, student.settings()),
        teacher_tflop=query_tflop(teacher, settings),
        validation=rows,
    )


def _checked(
    plan: DistillationPlan, teacher: Bundle, settings: Settings, out: Path
) -> DistillationPlan:
    """Refuse a plan that could teach nothing, and fill in whether images are augmented."""
    head_of(teacher, settings).check_learns("To distil its encoder, add --head prototype.")
    if not settings.views and (plan.into == "map" or not (plan.encoder or plan.crop)):
        raise InputError(
            "This teacher makes no views, so its own encoder has nothing to learn. Give a smaller "
            "student with --encoder, and no --into map, or give a --bundle that has a generator."
        )
    if plan.into == "map" and (odd := plan.model_fields_set - {"into"}):
        raise InputError(
            f"--into map trains no encoder, so it takes no --{min(odd).replace('_', '-')}. Leave "
            "that out, or use --into encoder."
        )
    if out.resolve() == teacher.folder.resolve():
        raise InputError(f"{out} is the teacher's own folder. Give another --out.")
    check_own_folder(out, workspace.DISTILLED, "distill")
    # A crop would change what the views add to an image, but hardly what a plain teacher sees.
    augment = not settings.views if plan.augment is None else plan.augment
    return plan.model_copy(update={"augment": augment})


def _checked_export(out: StudentBundle, teacher: Bundle, pool: Path) -> StudentBundle:
    """Refuse now what export would refuse after the training."""
    target = out.target or teacher.manifest.target
    precision, samples = choose_precision(target, out.precision), out.samples
    if precision in EIGHT_BITS:
        samples = samples or pool
        if not samples.is_dir():
            raise InputError(f"{precision} needs a folder of images. Give one as --samples.")
    if builder := builder_for(target, out.tensorrt, out.gpu):
        builder.check_takes(precision)
    require("export", "Distilling")
    require("cpu", "Checking the exported graph")
    return replace(out, target=target, precision=precision, samples=samples)


def _fitting(shape: EpisodeShape, validation: Dataset) -> EpisodeShape:
    """Return a shape with no more classes and queries than the dataset can give."""
    queries = max(1, min(shape.queries, int(validation.counts.min()) - shape.shot))
    way = max(2, min(shape.way, len(validation.classes)))
    return EpisodeShape(way, shape.shot, queries)


def _export(teacher: Bundle, settings: Settings, out: StudentBundle, reader: Reader) -> Bundle:
    weights = str((out.folder / workspace.DISTILLED).absolute())
    changes = {
        "name": "distilled",
        "encoder": EncoderRecipe(model=weights, text_tower=teacher.reads_names),
        "defaults": settings.replace(views=0),
    }
    recipe = teacher.manifest.recipe.model_copy(update=changes).replace(generator={"model": "none"})
    assert out.target is not None
    return export_bundle(
        recipe,
        out.target,
        out.folder,
        precision=out.precision,
        samples=out.samples,
        reader=reader.without_labels() if out.samples else DEFAULT_READER,
        tensorrt=out.tensorrt,
        gpu=out.gpu,
    )
