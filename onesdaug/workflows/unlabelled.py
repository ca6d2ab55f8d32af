"""Listing the unlabelled images that `enroll` and `eval` are given."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onesdaug.fewshot.unlabelled import sample_pool
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.folders import images_under, is_image
from onesdaug.inputs.options import ReadOptions
from onesdaug.progress import Progress


def list_unlabelled(path: Path, how: ReadOptions, progress: Progress) -> list[Path]:
    """Return the images of a folder tree or of a dataset's CSV, or a sample if they are many."""
    how = ReadOptions(include=how.include, exclude=how.exclude)
    found: Iterable[Path]
    if path.is_file() and not is_image(path):
        found = load_dataset(path, None, how).paths
    else:
        found = images_under([path], how)
    kept, count = sample_pool(found)
    if len(kept) < count:
        progress.note(f"Using a random {len(kept):,} of the {count:,} unlabelled images in {path}.")
    return kept
