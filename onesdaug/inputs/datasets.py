"""Reading a labelled set of images: a folder per class, or a list of file names and labels."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from onesdaug.errors import InputError
from onesdaug.inputs.folders.classes import read_class_folders
from onesdaug.inputs.folders.listing import images_under, is_image, is_video
from onesdaug.inputs.labels import Classes, class_key, classes_of, is_no_label, lookalikes
from onesdaug.inputs.lists.labelled import read_labelled_list
from onesdaug.inputs.reader import DEFAULT_READER, PassedOver, Reader, Source

log = logging.getLogger(__name__)
_LABEL_FILE = re.compile(r"metadata\.(csv|jsonl)|info\.labels|_?(annotations|classes)\.coco")
"""The names that tools give their label files, which count even in a form that is not read."""
OWN_LIST = "labels.csv"
"""A folder that holds a list of this name, and no other folder, is read by that list."""
_MOST_LISTS = 20
_SHOWN_CLASSES = 5


@dataclass(frozen=True)
class Dataset:
    """Image files by class. Images are numbered class by class, and both are sorted by name."""

    origin: Path
    classes: Classes
    reader: Reader = DEFAULT_READER

    @cached_property
    def paths(self) -> list[Path]:
        """Every image's path, in the order of their numbers."""
        return [path for paths in self.classes.values() for path in paths]

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of images in each class."""
        return np.array([len(paths) for paths in self.classes.values()])

    @cached_property
    def labels(self) -> np.ndarray:
        """The class number of each image in `paths`."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def sources(self) -> list[Source]:
        """Every image with its label, in the order of `paths`."""
        return [Source(path, label) for label, paths in self.classes.items() for path in paths]

    def first(self, per_class: int | None) -> Dataset:
        """Return a copy with the first `per_class` images of each class, or all if it is None."""
        return replace(self, classes={n: paths[:per_class] for n, paths in self.classes.items()})

    def spelt_like(self, known: Collection[str]) -> Dataset:
        """Return a copy in which each class that is `known` in another spelling has that one."""
        return replace(self, classes=_merged(self.classes, known, self.reader.exact_labels))


def load_dataset(
    path: Path, images: Path | None = None, reader: Reader = DEFAULT_READER
) -> Dataset:
    """List the images of a folder per class or of a CSV file, and say what was understood.

    `images` is the folder of a CSV's files, where it is not in one of the usual places. The only
    images that are decoded are those that may be masks, or that have an unknown bit depth.
    """
    passed = PassedOver()
    _check_options(path, images, reader)
    if reader.label is not None:
        return load_class([path], reader)
    if os.path.isfile(path / OWN_LIST) and not (
        reader.label_from or any(map(Path.is_dir, path.glob("[!.]*")))
    ):
        path /= OWN_LIST
    if path.is_dir():
        classes, source, exact = (
            read_class_folders(path, reader, passed),
            "their folders",
            set[str](),
        )
        if not reader.label_from:
            _refuse_own_labels(path, classes, passed.lists)
    else:
        classes, source, exact = read_labelled_list(path, images, reader, passed)
    blank = [
        n
        for n in classes
        if not n or (is_no_label(n) and n not in exact and not reader.exact_labels)
    ]
    unlabelled, notes = [file for name in blank for file in classes.pop(name)], list[str]()
    if unlabelled and not classes:
        raise InputError(f"There are no labelled images in {path}. Give some of them a label.")
    if unlabelled:
        notes.append(
            f"Images with no label are left out: {len(unlabelled):,}, such as {unlabelled[0]}. "
            "--unlabelled can use them."
        )
    classes = _merged(classes, exact, reader.exact_labels)
    if len(set(map(class_key, classes))) < len(classes):  # Later steps must keep these apart too.
        reader = replace(reader, exact_labels=True)
    elif alike := lookalikes(classes):
        listed = " and ".join(map(repr, alike[0]))
        log.warning(f"{listed} are separate classes. If they are one, spell them alike.")
    return _announced(Dataset(path, classes, reader), source, [*notes, *passed.sentences()])


def load_class(paths: Sequence[Path], reader: Reader) -> Dataset:
    """List photos, videos and folders of them, which all have the class `reader.label`."""
    passed, files = PassedOver(), list[Path]()
    for path in paths:
        _check_options(path, None, reader)
        found = read_class_folders(path, reader, passed) if path.is_dir() else {"": [path]}
        files += [file for own in found.values() for file in own]
    classes = _merged({str(reader.label): list(dict.fromkeys(files))}, (), reader.exact_labels)
    origin = paths[0] if len(paths) == 1 else Path(os.path.commonpath(map(os.path.abspath, paths)))
    return _announced(Dataset(origin, classes, reader), "--label", passed.sentences())


def _merged(classes: Classes, known: Collection[str], exact: bool) -> Classes:
    """Return the images by the class that each label means, with both in order of name."""
    names = classes_of((name for name, own in classes.items() for _ in own), known, exact=exact)
    merged: Classes = {name: [] for name in sorted(names.values())}
    for label, name in names.items():
        merged[name] += classes[label]
    return {n: sorted(own, key=lambda file: (file.name, str(file))) for n, own in merged.items()}


def _announced(dataset: Dataset, source: str, notes: list[str]) -> Dataset:
    """Say what was understood, and return the dataset with the bit depth that it settles."""
    if not dataset.paths:
        raise InputError(
            f"There are no images in {dataset.origin}{dataset.reader.among}. Give another folder."
        )
    dataset = replace(dataset, reader=dataset.reader.with_depth_of(dataset.paths))
    log.info("\n".join([_summary(dataset, source), *notes]))
    return dataset


def _check_options(path: Path, images: Path | None, reader: Reader) -> None:
    """Refuse a path that is no dataset, and an option that does not apply to its form."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder per class, or a CSV file.")
    if images and (path.is_dir() or not images.is_dir()):
        raise InputError(
            f"--images names the folder of a CSV file's images, and got {images} for {path}. "
            "Correct it or leave it out."
        )
    is_list = not (path.is_dir() or is_image(path) or is_video(path))
    if not (is_list or path.is_dir()) and reader.label is None:
        raise InputError(
            f"{path} is one image or video, and has no class. Give a folder per class or a CSV "
            "file. For `enroll`, --label CLASS names its class."
        )
    if is_list and (reader.label is not None or reader.label_from):
        raise InputError(
            f"--label and --label-from are for images and folders, and not for {path}."
        )
    if not is_list and (reader.label_column or reader.file_column):
        raise InputError(f"--label-column and --file-column are for a CSV, and {path} is not one.")
    if reader.label is not None and (reader.label_from or not reader.label.strip()):
        raise InputError("--label needs the name of a class, and takes the place of --label-from.")


def _summary(dataset: Dataset, source: str) -> str:
    classes, images = len(dataset.classes), len(dataset.paths)
    shown = [f"{name} ({len(paths):,})" for name, paths in dataset.classes.items()]
    rest = classes - _SHOWN_CLASSES
    sizes = " to ".join(f"{n:,}" for n in sorted({dataset.counts.min(), dataset.counts.max()}))
    spread = f" and {rest:,} more, with {sizes} each"
    return (
        f"{dataset.origin} has {images:,} image{'s' * (images != 1)} in {classes:,} "
        f"class{'es' * (classes != 1)}, named by {source}: {', '.join(shown[:_SHOWN_CLASSES])}"
        f"{spread * (rest > 0)}."
    )


def _refuse_own_labels(root: Path, classes: Classes, lists: list[Path]) -> None:
    """Refuse a folder that holds a list which sorts its images in another way than its folders."""
    folders = {os.path.abspath(path): name for name, paths in classes.items() for path in paths}
    for file in sorted(lists, key=lambda one: not _LABEL_FILE.match(one.name))[:_MOST_LISTS]:
        try:
            listed = read_labelled_list(file, None, Reader(exact_labels=True), PassedOver()).classes
        except InputError:
            agrees = not _LABEL_FILE.match(file.name)
        else:
            pairs = {
                (class_key(label), folders[place])
                for label, paths in listed.items()
                for place in map(os.path.abspath, paths)
                if place in folders and not is_no_label(label)
            }
            agrees = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
        if not agrees:
            raise InputError(
                f"{root} holds its own labels in {file}, so its folders may not be its classes. "
                "Give that file in the place of the folder, or add --label-from folder."
            )


def unlabelled_images(path: Path, reader: Reader) -> Iterable[Path]:
    """Return the images of a folder tree, or of a list: its rows with no label, if it has any."""
    reader = reader.without_labels()
    if path.is_file() and not (is_image(path) or is_video(path)):
        classes, _, exact = read_labelled_list(
            path, None, replace(reader, exact_labels=True), PassedOver()
        )
        blank = [name for name in classes if is_no_label(name) and name not in exact]
        return [file for name in sorted(blank or classes) for file in sorted(classes[name])]
    return images_under([path], reader)
