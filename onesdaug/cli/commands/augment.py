"""`onesdaug augment`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, show_json, show_warning
from onesdaug.settings import SCORING


@groups.settings_options(without=SCORING)
@groups.read_options(*groups.IMAGES, "skip_unreadable")
@groups.device_options(*groups.CLUSTER)
def augment(
    path: Annotated[Path, Argument(help="An image, or a folder to search for them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the tree is mirrored.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    format: Annotated[
        Literal["png", "jpg", "webp", "tiff", "bmp"], Option(help="All but jpg are lossless.")
    ] = "png",
    warps: Annotated[bool, Option("--warps", help="Also write each view's warped image.")] = False,
    contact_sheet: Annotated[
        bool, Option("--contact-sheet", help="Also draw up to 50 images beside their views.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace views that other settings or models made.")
    ] = False,
    *,
    run: groups.DeviceOptions,
    changes: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Write generated views of images. Run it again to go on where it stopped."""
    from onesdaug.bundle import Bundle
    from onesdaug.runtime.augmenting.outputs import LOG
    from onesdaug.runtime.augmenting.rendering import ViewRequest
    from onesdaug.runtime.augmenting.tree import augment_tree

    opened = Bundle.open(bundle)
    found = augment_tree(
        path,
        out,
        opened,
        ViewRequest(opened.generating(**changes), format, warps),
        run,
        reader=reader,
        contact_sheet=contact_sheet,
        overwrite=overwrite,
    )
    show_warning(found.skipped.warning())
    if as_json:
        show_json(vars(found) | {"skipped": found.skipped.files})
    else:
        show(f"Augmented {found.written} images into {out}; {found.up_to_date} were up to date.")
        if found.written:
            show(
                f"The median was {found.seconds:.3g} s an image, in at most "
                f"{found.peak_mib:,.0f} MiB, on {found.backend}. {out / LOG} has each one's."
            )
        if found.contact_sheet:
            show(f"Contact sheet: {found.contact_sheet}")
    show_caveat(opened)
