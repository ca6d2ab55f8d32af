"""Writing an enrolment and its encoder as one ONNX file, as `onesdaug pack` does."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.files import write_atomically
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.folders import images_under
from onesdaug.inputs.options import DEFAULTS, ReadOptions
from onesdaug.inputs.samples import photos
from onesdaug.packing.checking import PackingCheck, check_model
from onesdaug.packing.model import build_model
from onesdaug.progress import SILENT, Progress
from onesdaug.workflows.running import RunOptions, open_classifier

_SHAPES = ((301, 517), (640, 97), (23, 31))
"""Widths and heights that make the resize crop or pad along each axis, and enlarge."""


@dataclass(frozen=True)
class PackedFile:
    """What `pack_classifier` wrote."""

    bundle: Bundle
    classes: list[str]
    has_threshold: bool
    check: PackingCheck


def pack_classifier(
    file: Path,
    out: Path,
    bundle_folder: Path,
    run: RunOptions,
    *,
    fixed_size: bool = False,
    threshold: float | None = None,
    samples: Path | None = None,
    how: ReadOptions = DEFAULTS,
    progress: Progress = SILENT,
) -> PackedFile:
    """Pack the enrolment or the adapted bundle in `file`, and write it if its check passes."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise InputError(f"--out needs a file name that ends in .onnx (got {out}).")
    opened = open_classifier(file, bundle_folder, {}, threshold, progress)
    bundle, predictor, header = opened.bundle, opened.predictor, opened.enrolment.header
    _check_packable(file, bundle, predictor.settings, fixed_size)
    paths = list(images_under([samples], how)) if samples else []
    if header.bit_depth:
        progress.warn(
            f"{file} reads {header.bit_depth}-bit images, and the packed model takes 8 bits. Your "
            f"program must scale each pixel by 255 / {2**header.bit_depth - 1:,} first."
        )
    progress.update("joining the encoder and the head")
    packed = build_model(bundle, predictor, opened.threshold, fixed_size=fixed_size)
    with run.open_chain(bundle, progress) as chain:
        images = _check_images(paths, how.bit_depth or header.bit_depth, progress)
        check = check_model(packed, chain, predictor, opened.threshold, images)
    write_atomically(out, packed.to_bytes())
    write_atomically(classes_path(out), json.dumps(predictor.classes, indent=2) + "\n")
    has_threshold = opened.threshold is not None or predictor.fit.novelty_limit is not None
    return PackedFile(bundle, predictor.classes, has_threshold, check)


def classes_path(model: Path) -> Path:
    """Return the file of a packed model's class names, for runtimes that cannot read metadata."""
    return model.with_suffix(".classes.json")


def _check_packable(file: Path, bundle: Bundle, settings: Settings, fixed_size: bool) -> None:
    if settings.views and settings.gate:
        raise InputError(
            f"{file} generates views of each query, and a packed model has no generator. Teach "
            "their gain to one encoder with `onesdaug distill`, enrol with its bundle, and pack "
            "that. Or enrol with --views 0."
        )
    if bundle.manifest.graphs["encode"].is_for_gpu_kernels and not fixed_size:
        raise InputError(
            f"The 8-bit encoder of {bundle.folder} is for TensorRT, which needs --fixed-size. For "
            "a CPU, pack with a bundle that was exported for cpu or openvino."
        )


def _check_images(
    paths: Sequence[Path], bit_depth: int | None, progress: Progress
) -> Iterator[Image.Image]:
    """Yield the shipped photos in several shapes, and then the user's."""
    progress.update("comparing with classify")
    for photo in map(load_image, photos()):
        yield from (photo, *map(photo.resize, _SHAPES))
    for done, path in enumerate(paths):
        progress.update("comparing with classify on the samples", done, len(paths))
        yield load_image(path, bit_depth)
