"""`onesdaug distill`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, show_json, show_page, show_warning

_STUDENT: dict[str, tuple[Any, str]] = {
    "into": (
        Literal["encoder", "map"],
        "Fine-tune an encoder (the default), or fit a map from the encoder and the conditioner.",
    ),
    "encoder": (str, "The student, as for export. Default: the teacher's encoder."),
    "crop": (int, "The side of the student's picture. Default: its encoder's own."),
    "epochs": (int, "Default: as many as make 1,200 steps, and at most 100."),
    "rate": (float, "The learning rate. Default: 0.001 with batch norm, else 0.00005."),
    "train_batch_size": (int, "Default: 64."),
    "augment": (bool, "Crop and jitter its images. Default: only if the teacher has no views."),
}


@groups.settings_options(without=("gate",), default="the teacher's")
@groups.grouped_options("student", _STUDENT, "The student")
@groups.read_options(*groups.DATASETS)
@groups.device_options("backend", "batch_size", "ray", "workers")
def distill(
    pool: Annotated[Path, Argument(help="Images like those to classify. They need no labels.")],
    out: Annotated[Path, Option(metavar="DIR", help="The new bundle's folder.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    validation: Annotated[
        Path | None, Option(metavar="DATA", help="Other, labelled images, to measure accuracy on.")
    ] = None,
    per_class: options.PerClass = None,
    way: options.Way = 5,
    shot: options.Shot = 1,
    episodes: Annotated[
        int | None, Option(min=2, help="Of validation. Default: as many as make 15,000 queries.")
    ] = None,
    target: Annotated[options.Target | None, Option(help="Default: the teacher's.")] = None,
    precision: Annotated[options.Precision | None, Option(help="Default: the target's.")] = None,
    samples: Annotated[
        Path | None, Option(metavar="DIR", help="For 8 bits, as for export. Default: the pool.")
    ] = None,
    tensorrt: options.TensorRT = "auto",
    gpu: options.Gpu = None,
    device: options.Device = "auto",
    cache: options.Cache = None,
    *,
    run: groups.DeviceOptions,
    student: groups.Changes,
    changes: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Teach one encoder what a bundle's views or its larger encoder know, and export it."""
    from onesdaug.bundle import Bundle
    from onesdaug.inputs.datasets import load_dataset
    from onesdaug.inputs.sampling import EpisodeShape
    from onesdaug.schema import validate
    from onesdaug.train.distill import job
    from onesdaug.train.distill.plan import DistillationPlan

    teacher = Bundle.open(bundle)
    labelled = load_dataset(validation, None, reader) if validation else None
    found = job.distill(
        pool,
        teacher,
        job.StudentBundle(out, target, precision, samples, tensorrt, gpu),
        validate(DistillationPlan, student, "Invalid option"),
        changes,
        run,
        validation=labelled.first(per_class) if labelled else None,
        shape=EpisodeShape(way, shot),
        episode_count=episodes,
        reader=reader,
        cache=cache,
        device=device,
    )
    if as_json:
        show_json(found.model_dump() | {"warnings": found.warnings()})
    else:
        show_page(job.page(found), as_markdown=False)
        show(f"The {found.target} bundle is in {out}. Enrol your examples with --bundle {out}.")
    for warning in found.warnings():
        show_warning(warning)
    show_caveat(teacher)
