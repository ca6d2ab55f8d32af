"""`onesdaug enroll`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_json, show_table
from onesdaug.cli.running import SKIP_HINT, Skipped, open_chain, show_caveat
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.errors import InputError
from onesdaug.progress import Progress

if TYPE_CHECKING:
    from PIL import Image

    from onesdaug.bundle import Bundle
    from onesdaug.runtime.chain import Prepared
    from onesdaug.runtime.datasets import Dataset
    from onesdaug.runtime.enrolment import Enrolment, Entry


@settings_options(default="the file's, else the recipe's")
def enroll(
    out: Annotated[
        Path, Option(metavar="FILE", help="The enrolment. One that exists is added to.")
    ],
    support: Annotated[
        Path | None, Argument(help="A folder per class, or a CSV. Leave it out to list or remove.")
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    remove: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Remove a class. It can be repeated.")
    ] = None,
    remove_example: Annotated[
        list[str] | None, Option(metavar="CLASS/FILE", help="Remove one example, by name or id.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Make the file hold SUPPORT and nothing else.")
    ] = False,
    images: options.Images = None,
    per_class: options.PerClass = None,
    skip_unreadable: options.SkipUnreadable = False,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    tuned: options.Tuned = True,
    *,
    changes: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Augment labelled examples once, and save them for `classify` and `serve`."""
    from onesdaug.bundle import Bundle
    from onesdaug.limits import check_size
    from onesdaug.runtime.datasets import load_dataset
    from onesdaug.runtime.enrolment import Enrolment, holding
    from onesdaug.runtime.linear_heads import check_fixed
    from onesdaug.runtime.tuned import tuned_settings

    if support is None and replace:
        raise InputError("--replace needs the examples to enrol. Give a folder per class.")
    if support is None and not (remove or remove_example or changes):
        return _show(Enrolment.load(out), out, Skipped(), as_json)
    data = load_dataset(support, images).first(per_class) if support else None
    opened, skipped = Bundle.open(bundle) if data else None, Skipped()
    with holding(out), progress_display() as progress:
        earlier = Enrolment.load(out) if out.exists() or not data else None
        if earlier and not replace:
            enrolment = _removed(earlier, remove or [], remove_example or []).rescored(changes, out)
        else:
            assert opened is not None
            start = tuned_settings(opened, progress) if tuned else {}
            empty = Enrolment.empty(opened, opened.settings(start, **changes))
            enrolment = _removed(empty, remove or [], remove_example or [])
        if data and opened:
            enrolment.check(opened, out, adding=True)
            if fixed := opened.fixed_classes(enrolment.header.settings):
                check_fixed(fixed, {*enrolment.counts, *data.classes}, enrolment.header.settings)
                progress.warn("The adapted head answers, whatever the examples. See --head.")
            check_size(len(data.classes), len(data.paths), support)
            reading = _examples(
                data, opened, enrolment, skipped if skip_unreadable else None, progress
            )
            with (
                reading as examples,
                open_chain(opened, backend, batch_size, compile, progress) as chain,
            ):
                enrolment = enrolment.adding(
                    chain, examples, progress, total=len(data.paths), earlier=earlier
                )
            _review(enrolment, data, progress)
        enrolment.save(out)
    _show(enrolment, out, skipped, as_json)
    skipped.show()
    if opened:
        show_caveat(opened)
    return None


@contextmanager
def _examples(
    data: Dataset, bundle: Bundle, enrolment: Enrolment, skipped: Skipped | None, progress: Progress
) -> Iterator[Iterator[tuple[Entry, Image.Image | Prepared]]]:
    """Unless bad files are to be `skipped`, every image is read before this is entered."""
    from onesdaug.runtime.chain import prepare
    from onesdaug.runtime.decoding import load_image, readable
    from onesdaug.runtime.enrolment import Entry
    from onesdaug.runtime.reading import read_beforehand

    def read(example: tuple[str, Path]) -> tuple[Entry, Prepared]:
        label, path = example
        image = load_image(path)
        return Entry.of(label, path.name, image), prepare(bundle, image, enrolment.header.settings)

    labelled = [(label, path) for label, paths in data.classes.items() for path in paths]
    if skipped:
        found = ((label, *one) for label, path in labelled for one in readable([path], skipped.add))
        yield ((Entry.of(label, path.name, image), image) for label, path, image in found)
    else:
        with read_beforehand(labelled, read, progress, SKIP_HINT) as (_, examples):
            yield examples


def _removed(enrolment: Enrolment, classes: list[str], examples: list[str]) -> Enrolment:
    for example in examples:
        label, _, name = example.rpartition("/")
        if not (label and name):
            raise InputError(f"--remove-example takes CLASS/FILE (got {example!r}).")
        enrolment = enrolment.without(label, [name])
    for label in classes:
        enrolment = enrolment.without(label)
    return enrolment


def _review(enrolment: Enrolment, data: Dataset, progress: Progress) -> None:
    """Point out what the user may not have meant."""
    from onesdaug.text import storable

    if lost := [label for label in data.classes if label not in enrolment.counts]:
        raise InputError(f"No image of the class {lost[0]!r} can be read. Replace or remove it.")
    unseen = {(label, storable(p.name)) for label, paths in data.classes.items() for p in paths}
    labels, stale = dict[str, str](), []
    for entry in reversed(enrolment.header.examples):
        if labels.setdefault(entry.id, entry.label) != entry.label:
            progress.warn(f"{entry.label}/{entry.name} is also an example of {labels[entry.id]}.")
        if entry.label in data.classes and (entry.label, entry.name) not in unseen:
            stale.append(f"{entry.label}/{entry.name}")
        unseen.discard((entry.label, entry.name))
    if stale:
        progress.note(
            f"Kept {len(stale)} earlier examples of these classes that {data.origin} does not "
            f"have, such as {stale[-1]}. --replace drops all that it does not have."
        )


def _show(enrolment: Enrolment, path: Path, skipped: Skipped, as_json: bool) -> None:
    if as_json:
        settings = enrolment.header.settings.model_dump()
        found = {"settings": settings, "classes": enrolment.listing(), "skipped": skipped.files}
        show_json({"file": str(path), "precision": enrolment.header.precision, **found})
        return
    show_table(["class", "examples"], [(name, str(n)) for name, n in enrolment.counts.items()])
    views = enrolment.header.settings.views
    made = f", made in {enrolment.header.precision}" if enrolment.header.precision else ""
    show(f"\n{path} holds these, with {views} view{'s' * (views != 1)} of each example{made}.")
