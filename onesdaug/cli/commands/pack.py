"""`onesdaug pack`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_caveat, show_json
from onesdaug.cli.read_options import IMAGES, read_options
from onesdaug.cli.settings import Changes
from onesdaug.errors import require
from onesdaug.inputs.options import ReadOptions


@read_options(*IMAGES)
def pack(
    file: Annotated[Path, Argument(help="What `enroll` wrote, or the bundle from `adapt`.")],
    out: Annotated[Path, Option(metavar="MODEL.onnx", help="The file to write.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    fixed_size: Annotated[
        bool, Option("--fixed-size", help="Leave out the resize, as TensorRT needs.")
    ] = False,
    threshold: options.Threshold = None,
    samples: Annotated[
        Path | None, Option(metavar="DIR", help="Also compare it with `classify` on these images.")
    ] = None,
    backend: options.Backend = None,
    *,
    reading: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Write a classifier as one standard ONNX file, for a program that has no onesdaug."""
    require("pack", "Packing")
    require("cpu", "Checking the packed model")
    from onesdaug.workflows.pack import classes_path, pack_classifier
    from onesdaug.workflows.running import RunOptions

    with progress_display() as progress:
        packed = pack_classifier(
            file,
            out,
            bundle,
            RunOptions(backend),
            fixed_size=fixed_size,
            threshold=threshold,
            samples=samples,
            how=ReadOptions(**reading),
            progress=progress,
        )
    size, how, check = out.stat().st_size, packed.bundle.preprocessing, packed.check
    if as_json:
        about = {"file": str(out), "bytes": size, "classes": packed.classes}
        about["classes_file"] = str(classes_path(out))
        show_json(about | {"size": how.crop if fixed_size else None, "check": asdict(check)})
    else:
        takes = f"{how.crop} x {how.crop}, which you make by a {how}" if fixed_size else "any size"
        show(
            f"{out} has {len(packed.classes):,} classes and "
            f"{'a' if packed.has_threshold else 'no'} threshold, in {size / 2**20:,.1f} MiB.\n"
            f"It takes RGB images of {takes}. The class names are also in {classes_path(out)}.\n"
            f"It gave the answer of `classify` for {check.same_answers:,} of {check.images:,} "
            f"images, and no score differed by more than {check.largest_difference:.2g}."
        )
    show_caveat(packed.bundle)
