"""`onesdaug pack`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, show_json
from onesdaug.errors import require


@groups.read_options(*groups.IMAGES)
@groups.device_options("backend")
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
    *,
    run: groups.DeviceOptions,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Write a classifier as one standard ONNX file, for a program that has no onesdaug."""
    require("pack", "Packing")
    require("cpu", "Checking the packed model")
    from onesdaug.classifier import bundle_for, open_classifier
    from onesdaug.packing.job import classes_path, pack_classifier
    from onesdaug.runtime.shared import SharedChain

    with SharedChain(bundle_for(file, bundle), run) as chain:
        packed = open_classifier(chain, file, threshold=threshold, reader=reader).check_ready()
        check = pack_classifier(packed, out, fixed_size=fixed_size, samples=samples)
    size, sizing = out.stat().st_size, packed.bundle.preprocessing
    has_threshold = packed.threshold != "off"
    if as_json:
        about = {"file": str(out), "bytes": size, "classes": packed.classes}
        about["classes_file"] = str(classes_path(out))
        show_json(about | {"size": sizing.crop if fixed_size else None, "check": asdict(check)})
    else:
        takes = f"{sizing.crop} x {sizing.crop}, which you make by a {sizing}"
        takes = takes if fixed_size else "any size"
        show(
            f"{out} has {len(packed.classes):,} classes and "
            f"{'a' if has_threshold else 'no'} threshold, in {size / 2**20:,.1f} MiB.\n"
            f"It takes RGB images of {takes}. The class names are also in {classes_path(out)}.\n"
            f"It gave the answer of `classify` for {check.same_answers:,} of {check.images:,} "
            f"images, and no score differed by more than {check.largest_difference:.2g}."
        )
    show_caveat(packed.bundle)
