"""`onesdaug enroll`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show, show_caveat, show_json, show_table, show_warning
from onesdaug.errors import InputError, option

if TYPE_CHECKING:
    from onesdaug.classifier.checks import Doubt, Review
    from onesdaug.classifier.enrolment import Enrolment
    from onesdaug.inputs.datasets import Dataset

_SHOWN_DOUBTS = 5
_FORGETTABLE = ("unlabelled", "validation", "threshold", "regions")


def _more(metavar: str, help: str) -> object:
    return Option(metavar=metavar, help=help, rich_help_panel="Beside the examples")


@groups.settings_options(default="the file's, else the recipe's")
@groups.read_options(*groups.DATASETS, "label", "skip_unreadable")
@groups.device_options(*groups.LOCAL)
def enroll(
    out: Annotated[
        Path, Option(metavar="FILE", help="The enrolment. One that exists is added to.")
    ],
    support: Annotated[
        list[Path] | None,
        Argument(
            help="A folder per class of photos or videos, or a CSV. With --label, any number of "
            "photos, videos and folders. Leave it out to list or remove."
        ),
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    remove: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Remove a class. It can be repeated.")
    ] = None,
    remove_example: Annotated[
        list[str] | None, Option(metavar="CLASS/FILE", help="Remove one example, by name or id.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Replace the file's examples, and keep its settings.")
    ] = False,
    describe: Annotated[
        list[str] | None, _more("CLASS[=TEXT]", "Words for a class, which then needs no photo.")
    ] = None,
    descriptions: Annotated[
        Path | None, _more("FILE", "A CSV with the columns class and description.")
    ] = None,
    unlabelled: Annotated[
        Path | None, _more("DIR", "Images of these classes that have no labels.")
    ] = None,
    validation: Annotated[
        Path | None, _more("DATA", "Other labelled photos, to fit confidence and threshold on.")
    ] = None,
    threshold: Annotated[
        str | None, _more(options.THRESHOLDS, "When to answer `unknown`. Default: auto.")
    ] = None,
    accept: Annotated[
        float | None,
        _more("SHARE", "The share of known images that `auto` accepts. Default: nearly all."),
    ] = None,
    region: Annotated[
        tuple[float, float, float, float] | None,
        _more("LEFT TOP RIGHT BOTTOM", "The part of each picture that matters, from 0 to 1."),
    ] = None,
    regions: Annotated[
        Path | None, _more("FILE", "A CSV of name,left,top,right,bottom, to classify each of.")
    ] = None,
    forget: Annotated[
        list[str] | None,
        _more("WHAT", "Drop the file's `unlabelled`, `validation`, `threshold` or `regions`."),
    ] = None,
    images: options.Images = None,
    per_class: options.PerClass = None,
    tuned: options.Tuned = True,
    *,
    run: groups.DeviceOptions,
    changes: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Learn classes from labelled examples, and save them for `classify` and `serve`."""
    from onesdaug.classifier.checks import review
    from onesdaug.classifier.enrolling import EnrolmentRequest, stored_regions, update_enrolment
    from onesdaug.fewshot.unknown import checked_threshold
    from onesdaug.inputs.datasets import load_class, load_dataset
    from onesdaug.inputs.folders.listing import is_image
    from onesdaug.inputs.images.region import checked_region
    from onesdaug.inputs.lists.descriptions import parse_descriptions, read_descriptions
    from onesdaug.inputs.lists.regions import regions_of
    from onesdaug.inputs.reader import SkippedFiles
    from onesdaug.inputs.sampling import list_unlabelled
    from onesdaug.runtime.shared import SharedChain

    given = [name for name in (*groups.DATASETS, "label") if getattr(reader, name)]
    if given and not (support or unlabelled or validation):
        raise InputError(f"{option(given[0])} needs examples to enrol. Give a folder or a CSV.")
    if odd := set(forget or ()) - set(_FORGETTABLE):
        raise InputError(f"--forget takes {', '.join(_FORGETTABLE)} (got {min(odd)!r}).")
    if accept is not None and not 0 < accept < 1:
        raise InputError(f"--accept is a share between 0 and 1, such as 0.95 (got {accept:g}).")
    checked_region(region)
    named = regions_of(regions)
    has_list = any(path and path.is_file() for path in (*(support or ()), validation))
    known = named or (stored_regions(out) if has_list else {})
    reader = dataclasses.replace(reader, videos=True, regions=known)
    texts = read_descriptions(descriptions) if descriptions else {}

    data = None
    if support and reader.label is not None and not images:
        data = load_class(support, reader)
    elif support and len(support) > 1:
        raise InputError(
            "Several paths are the examples of one class, so they need --label CLASS and no "
            "--images. For several classes, give the folder that holds their folders, or a CSV."
        )
    elif support:
        data = load_dataset(support[0], images, reader)

    def load_beside(path: Path) -> Dataset:
        # The options for a CSV, a folder or a photo do not apply to another kind beside it.
        alike = not support or all(
            kind(path) == kind(support[0]) for kind in (Path.is_dir, is_image)
        )
        own = reader if alike else reader.without_labels()
        return load_dataset(path, images if alike else None, own)

    asked = EnrolmentRequest(
        data=data.first(per_class) if data else None,
        changes=changes,
        remove=remove or (),
        remove_examples=remove_example or (),
        replace=replace,
        descriptions=texts | parse_descriptions(describe or ()),
        unlabelled=list_unlabelled(unlabelled, reader) if unlabelled else (),
        validation=load_beside(validation) if validation else None,
        forget=forget or (),
        threshold=None if threshold is None else checked_threshold(threshold),
        accept=accept,
        bit_depth=reader.bit_depth,
        region=region,
        regions=named,
    )
    with SharedChain(bundle, run) as chain:
        enrolment = update_enrolment(out, asked, chain, reader, tuned=tuned)
    found, skipped = review(enrolment), reader.skipped or SkippedFiles()
    if as_json:
        header = enrolment.header
        show_json(
            {
                "file": str(out),
                **header.model_dump(include={"precision", "settings", "descriptions", "fit"}),
                "threshold": header.threshold,
                "region": header.region,
                "regions": header.regions,
                "classes": enrolment.listing(),
                "distinct": found.distinct,
                "checks": [asdict(doubt) for doubt in found.doubts],
                "advice": found.advice,
                "skipped": skipped.files,
            }
        )
    else:
        _show(enrolment, found, out)
    _show_doubts(found.doubts)
    show_warning(skipped.warning())
    if asked.encodes:
        show_caveat(chain.bundle)


def _show(enrolment: Enrolment, found: Review, path: Path) -> None:
    header = enrolment.header
    rows = [(name, str(n), str(found.distinct[name])) for name, n in enrolment.counts.items()]
    show_table(["class", "examples", "distinct"], rows)
    views = header.settings.views
    made = f", made in {header.precision}" if header.precision else ""
    with_views = f", with {views} view{'s' * (views != 1)} of each example" if views else ""
    show(f"\n{path} holds these{with_views}{made}.")
    for sentence in header.fit.sentences() if header.fit else ():
        show(sentence)
    if header.regions:
        show(f"Each query gets an answer for each of its {len(header.regions):,} named regions.")
    elif header.region:
        show(f"Only the region {' '.join(f'{e:g}' for e in header.region)} of a picture counts.")
    if header.shrinks_first:
        show("It is cut after a large photo is shrunk. For full detail, enrol with --replace.")
    if header.threshold == "off":
        show("Every image gets a class, since the threshold is off.")
    elif header.threshold != "auto":
        show(f"An image is unknown past a distance of {header.threshold:g}.")
    elif not (header.fit and header.fit.accept):
        show("A blank frame, or an image that is unlike every class, is unknown.")
    for sentence in found.advice:
        show(sentence)


def _show_doubts(doubts: list[Doubt]) -> None:
    seen = Counter[str]()
    for doubt in doubts:
        seen[doubt.kind] += 1
        if seen[doubt.kind] <= _SHOWN_DOUBTS:
            show_warning(doubt.message)
    if hidden := sum(max(0, count - _SHOWN_DOUBTS) for count in seen.values()):
        show_warning(f"There are {hidden:,} more such doubts. --json lists them all, as `checks`.")
