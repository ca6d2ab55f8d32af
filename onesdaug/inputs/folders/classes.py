"""Telling which folders of a tree are its classes."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from onesdaug.errors import InputError
from onesdaug.inputs.folders.listing import (
    images_in,
    is_image,
    kind_passed_over,
    tree,
    videos_among,
)
from onesdaug.inputs.images.decoding import load_image, stored_size
from onesdaug.inputs.labels import Classes, class_key
from onesdaug.inputs.reader import PassedOver, Reader
from onesdaug.text import class_name

_Place = tuple[str, ...]
"""A folder, as the names that lead to it from the dataset's own."""
_WRAPPERS = ("image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "data")
_MASKS = ("mask", "masks", "labels", "annotations", "segmentationclass")
_LISTS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".labels")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?)(?:set)?(?![a-z])", re.IGNORECASE
)
_NAMINGS: dict[str, Callable[[_Place], str]] = {
    "folder": lambda place: place[-1],
    "top": lambda place: place[0],
    "path": "/".join,
}
_ENDING = re.compile(r"[-_. ](?:(masks?|seg|segmentation|gt)|labels?|anno)$", re.IGNORECASE)
_LOSSY = (".jpg", ".jpeg", ".heic")
_MOST_COLOURS = 32


def is_split_name(name: str) -> bool:
    """Return whether a name is that of a split, such as `train` or `Validation`."""
    return bool(_SPLIT.fullmatch(name))


def find_split(folder: Path, *names: str) -> Path | None:
    """Return the folder or CSV of the first named split, such as `train`, that `folder` holds."""
    for name in names:
        if (folder / name).is_dir() and not images_in(folder / name):  # Else it is a class.
            return folder / name
        for table in (folder / f"{name}.csv", folder / "split" / f"{name}.csv"):
            if table.is_file():
                return table
    return None


def read_class_folders(root: Path, reader: Reader, passed: PassedOver) -> Classes:
    """Return the images under `root` by class, or refuse a tree that has several readings.

    A class is a folder that holds images, at any depth.
    """
    held = _holders(root, reader, passed)
    if reader.label is not None:
        return {class_name(reader.label): [path for paths in held.values() for path in paths]}
    if not reader.label_from:
        _refuse_splits(root, [place for place in held if place], reader)
    for loose in held.pop((), []):
        passed.add("images in no class's folder", loose)
    # A lone `images` folder is no class: its labels are in a list beside it.
    flat = len(held) == 1 and not reader.label_from and "/".join(*held).lower() in _WRAPPERS
    if flat or not held:
        lists = f" Its labels may be in {passed.lists[0]}: give that." if passed.lists else ""
        raise InputError(
            f"{root} has no subfolders of classes with images{reader.among}. Put each class's "
            "images in a folder of its own, or give a CSV file with the columns "
            f"filename,label. For `enroll`, --label gives them all one class.{lists}"
        )
    places = _unwrapped(list(held))
    if not reader.label_from:
        _refuse_ambiguous(root, places, class_name if reader.exact_labels else class_key)
    classes: Classes = defaultdict(list)
    for place, paths in zip(places, held.values(), strict=True):
        classes[class_name(_NAMINGS[reader.label_from or "folder"](place))] += paths
    return classes


def _holders(root: Path, reader: Reader, passed: PassedOver) -> dict[_Place, list[Path]]:
    """Return the chosen images of each folder that has any, and refuse a class that is empty."""
    held: dict[_Place, list[Path]] = defaultdict(list)
    seen, reached = [], set[_Place]()

    def skips(folder: Path) -> bool:
        if excluded := reader.excludes(folder.relative_to(root)):
            passed.add("folders left out by --exclude", folder)
            reached.update(_lineage(folder.relative_to(root).parts))
        return excluded

    for folder, files in tree(root, skips):
        place = folder.relative_to(root).parts
        seen.append(place)
        images, videos = [], videos_among(files, reader)
        for file in files:
            if file in videos or is_image(file):
                images.append(file)
            else:
                passed.add(kind_passed_over(file, reader), file)
                if file.suffix.lower() in _LISTS and not reader.excludes(file.relative_to(root)):
                    passed.lists.append(file)
        taken = {image: reader.takes("/".join((*place, image.name))) for image in images}
        masks = masks_among([image for image in images if taken[image] and image not in videos])
        for image in images:
            if not taken[image]:
                passed.add("images left out by --include or --exclude", image)
            elif image in masks and not reader.singles_out(image.relative_to(root)):
                passed.add("masks of the photos beside them", image)
            else:
                held[place].append(image)
        reached.update(_lineage(place) if images else ())
    for place in seen:
        if not place or place in reached or place[:-1] not in reached:
            continue
        if len(place) == 1 and not (
            reader.include or reader.label or find_split(root, "test", "train")
        ):
            raise InputError(
                f"The class {root / place[0]} has no images. Add some, or leave it out with "
                "--exclude."
            )
        passed.add("folders with no images", root.joinpath(*place))
    return held


def _lineage(place: _Place) -> list[_Place]:
    """Return a folder and those above it."""
    return [place[:depth] for depth in range(len(place) + 1)]


def _refuse_splits(root: Path, places: Collection[_Place], reader: Reader) -> None:
    """Refuse a tree with folders such as `train` and `test` side by side, at any depth."""
    siblings: dict[tuple[_Place, str], list[str]] = defaultdict(list)
    for folder in sorted({above for place in places for above in _lineage(place)[1:]}):
        if _SPLIT.search(folder[-1]):  # `seg_train` pairs with `seg_test`, and not `test_tube`.
            siblings[folder[:-1], _SPLIT.sub("", folder[-1]).lower()].append(folder[-1])
    for (parent, _), names in siblings.items():
        if len(names) > 1:
            raise InputError(
                f"{root.joinpath(*parent)} holds splits ({', '.join(names)}), and not classes. "
                f"Choose one: name its folder or its CSV, or add --include {names[-1]}. If they "
                "are classes, give --label-from folder."
            )
    split = None if reader.include else find_split(root, "test", "val", "train")
    if split and split.is_dir():  # With one class in it, it is a class with a wrapper.
        inside = sum(place[0] == split.name for place in places)
        split = split if 1 < inside < len(places) else None
    if split:
        raise InputError(f"{root} holds splits, and not classes. Choose one, such as {split}.")


def _unwrapped(places: list[_Place]) -> list[_Place]:
    """Replace a wrapper, such as `Imgs` in `banana/Imgs`, with the folder that it is alone in."""
    while True:
        within = Counter(above for place in places for above in _lineage(place))
        alone = {place for place in places if len(place) > 1 and within[place[:-1]] == 1}
        same = len({place[-1].lower() for place in alone}) == 1 and len(alone) == len(places) > 1
        wrappers = {place for place in alone if same or place[-1].lower() in _WRAPPERS}
        if not wrappers:
            return places
        places = [place[:-1] if place in wrappers else place for place in places]


def _refuse_ambiguous(root: Path, places: list[_Place], key: Callable[[str], str]) -> None:
    """Refuse two folders that would give one class, and a class inside another."""
    names = {place[-1].lower(): place[-1] for place in places}
    if names.keys() & _WRAPPERS and (masks := names.keys() & _MASKS):
        raise InputError(
            f"{root} holds images and their {min(masks)}, and not classes. Add --exclude "
            f"{names[min(masks)]}. If they are classes, give --label-from folder."
        )
    first: dict[str, _Place] = {}
    everyone = set(places)
    for place in places:
        twin, path = first.setdefault(key(place[-1]), place), root.joinpath(*place)
        outer = next((above for above in _lineage(place)[:-1] if above in everyone), None)
        are_siblings = twin[:-1] == place[:-1]
        if twin != place and are_siblings and class_name(twin[-1]) == class_name(place[-1]):
            raise InputError(
                f"Two folders in {path.parent} have the same name, with its accents encoded in two "
                "ways. Merge them."
            )
        if not are_siblings:
            fault = f"{root.joinpath(*twin)} and {path} both hold images, under one name"
        elif outer:
            fault = f"{path} holds images, and so does {root.joinpath(*outer)} above it"
        else:
            continue
        readings = ", ".join(
            f"`{choice}` gives {len(set(map(name, places)))} classes such as {name(place)!r}"
            for choice, name in _NAMINGS.items()
        )
        raise InputError(
            f"{fault}, so the classes are unclear. Choose with --label-from: {readings}. Or leave "
            "some folders out with --exclude."
        )


def masks_among(paths: list[Path]) -> set[Path]:
    """Return the files that have a photo's stem and its shape, and the flat colours of a mask.

    The stem may have an ending such as `_mask`. No file is a mask by its name alone.
    """
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[path.parent, _ENDING.sub("", path.stem)].append(path)
    found = set[Path]()
    for twins in (twins for twins in by_stem.values() if len(twins) > 1):
        named = [path for path in twins if _ENDING.search(path.stem)]
        flat = [path for path in named or twins if _is_flat(path)]
        photos = [path for path in twins if path not in flat]
        found.update(one for one in flat if any(_has_shape_of(one, photo) for photo in photos))
    return found


def _is_flat(path: Path) -> bool:
    """Return whether a few colours fill nearly all of it. A mask's edges may be smoothed."""
    is_lossy, ending = path.suffix.lower() in _LOSSY, _ENDING.search(path.stem)
    if is_lossy and not (ending and ending[1]):  # A photo of a printed label is flat too.
        return False
    try:
        image = load_image(path, 16)
    except InputError:  # It is reported when it is read as a photo.
        return False
    if is_lossy:  # Compression scatters each colour over the levels near it.
        image = image.point(lambda level: round(level / 17))
    counts = sorted(count for count, _ in image.getcolors(256) or ())
    smoothed = sum(counts[-2:]) > 0.9 * image.width * image.height
    return smoothed or (0 < len(counts) <= _MOST_COLOURS and not is_lossy)


def _has_shape_of(mask: Path, photo: Path) -> bool:
    """Return whether two images have the same proportions, however each is turned."""
    try:
        own, other = (max(size) / min(size) for size in map(stored_size, (mask, photo)))
    except InputError:
        return False
    return math.isclose(own, other, rel_tol=0.02)
