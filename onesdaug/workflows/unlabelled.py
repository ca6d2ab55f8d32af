"""Listing the unlabelled images that `enroll`, `eval` and `distill` are given."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onesdaug.fewshot.unlabelled import sample_pool
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.folders import images_under, is_image
from onesdaug.inputs.options import ReadOptions
from onesdaug.progress import Progress


def unlabelled_images(path: Path, how: ReadOptions) -> Iterable[Path]:
    """Return the images of a folder tree, or of a dataset's CSV, whose labels are ignored."""
    how = ReadOptions(include=how.include, exclude=how.exclude)
    if path.is_file() and not is_image(path):
        return load_dataset(path, None, how).paths
    return images_under([path], how)


def list_unlabelled(path: Path, how: ReadOptions, progress: Progress) -> list[Path]:
    """Return those images for `--unlabelled`, or a sample of them if they are many."""
    kept, count = sample_pool(unlabelled_images(path, how))
    if len(kept) < count:
        progress.note(f"Using a random {len(kept):,} of the {count:,} unlabelled images in {path}.")
    return kept
