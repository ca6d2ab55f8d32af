"""Writing an enrolment and its encoder as one ONNX file, as `onesdaug pack` does."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier import Classifier
from onesdaug.errors import InputError
from onesdaug.files import clear_abandoned, write_atomically
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.folders import images_under
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.samples import photos
from onesdaug.packing.checking import PackingCheck, check_model
from onesdaug.packing.model import build_model

log = logging.getLogger(__name__)
_SHAPES = ((301, 517), (640, 97), (23, 31))
"""Widths and heights that make the resize crop or pad along each axis, and enlarge."""


def pack_classifier(
    classifier: Classifier, out: Path, *, fixed_size: bool = False, samples: Path | None = None
) -> PackingCheck:
    """Pack a classifier, compare the result with it, and write the file only if they agree."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise InputError(f"--out needs a file name that ends in .onnx (got {out}).")
    _check_packable(classifier.origin, classifier.bundle, classifier.settings, fixed_size)
    if fixed_size and classifier.enrolment.header.region:
        raise InputError(
            f"{classifier.origin} looks at a region, which a model of a fixed size cannot cut out. "
            "Leave out --fixed-size, or enrol pictures that are already cut."
        )
    paths = list(images_under([samples], classifier.reader)) if samples else []
    if depth := classifier.enrolment.header.bit_depth:
        log.warning(
            f"{classifier.origin} reads {depth}-bit images, and the packed model takes 8 bits. "
            f"Your program must scale each pixel by 255 / {2**depth - 1:,} first."
        )
    progress.update("joining the encoder and the head")
    packed = build_model(classifier, fixed_size=fixed_size)
    check = check_model(packed, classifier, _check_images(paths, classifier.reader))
    clear_abandoned(out)
    clear_abandoned(classes_path(out))
    write_atomically(out, packed.to_bytes())
    write_atomically(classes_path(out), json.dumps(classifier.classes, indent=2) + "\n")
    return check


def classes_path(model: Path) -> Path:
    """Return the file of a packed model's class names, for runtimes that cannot read metadata."""
    return model.with_suffix(".classes.json")


def _check_packable(file: object, bundle: Bundle, settings: Settings, fixed_size: bool) -> None:
    if settings.views and settings.gate:
        raise InputError(
            f"{file} generates views of each query, and a packed model has no generator. Teach "
            "their gain to one encoder with `onesdaug distill`, enrol with its bundle, and pack "
            "that. Or enrol with --views 0."
        )
    encode = bundle.manifest.graphs["encode"]
    if fixed_size and encode.int8_form and not encode.is_for_gpu_kernels:
        remedy = bundle.how_to_export("--target cpu --precision fp16 --bundle fp16")
        raise InputError(
            f"--fixed-size is for TensorRT, which cannot read the INT8 of {bundle.folder}, since "
            f"that is a CPU's. For TensorRT, {remedy}, and pack with `--bundle fp16`. The "
            "enrolment works as it is. For a CPU, leave out --fixed-size."
        )
    if encode.is_for_gpu_kernels and not fixed_size:
        raise InputError(
            f"The 8-bit encoder of {bundle.folder} is for TensorRT, which needs --fixed-size. For "
            "a CPU, pack with a bundle that was exported for cpu or openvino."
        )


def _check_images(paths: Sequence[Path], reader: Reader) -> Iterator[Image.Image]:
    """Yield the shipped photos in several shapes, and then the user's."""
    progress.update("comparing with classify")
    for photo in map(load_image, photos()):
        yield from (photo, *map(photo.resize, _SHAPES))
    for done, path in enumerate(paths):
        progress.update("comparing with classify on the samples", done, len(paths))
        yield reader.load(path)
