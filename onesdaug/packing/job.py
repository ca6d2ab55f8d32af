"""Writing an enrolment and its encoder as one ONNX file, as `onesdaug pack` does."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.classifier import FewShotClassifier
from onesdaug.engines.compare import relative_error
from onesdaug.engines.loading import probe_tolerance
from onesdaug.engines.ort import plain_session
from onesdaug.errors import InputError, NumericalError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.fewshot.unknown import as_novelty
from onesdaug.fewshot.vectors import unit
from onesdaug.files import clear_abandoned, write_atomically
from onesdaug.inputs.folders.listing import images_under
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.region import cut_to
from onesdaug.inputs.images.resizing import PreparedImage, fit
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.samples import photos
from onesdaug.packing.model import PackedModel, build_model

log = logging.getLogger(__name__)
_SHAPES = ((301, 517), (640, 97), (23, 31))
"""Widths and heights that make the resize crop or pad along each axis, and enlarge."""


def pack_classifier(
    classifier: FewShotClassifier,
    out: Path,
    *,
    fixed_size: bool = False,
    samples: Path | None = None,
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
    if classifier.regions:
        log.warning(
            f"{classifier.origin} has named regions, and the packed model classifies one picture. "
            "Your program must cut each region out. `enroll --json` lists their edges."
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


_SCORE_TOLERANCE = 0.005
_PIXEL_TOLERANCE = 0.02
"""The share of pixels that may be over a grey level off, as at the box filter's exact ties."""


@dataclass(frozen=True)
class PackingCheck:
    """How the packed model's answers compare with those of `classify`."""

    images: int
    same_answers: int
    """The number of images with the same label, or that both call unknown."""
    largest_difference: float
    """The largest difference in any class's probability."""


def check_model(
    packed: PackedModel, classifier: FewShotClassifier, images: Iterable[Image.Image]
) -> PackingCheck:
    """Run the model in ONNX Runtime, and raise `NumericalError` if any stage disagrees.

    A grey level of rounding can change a close answer, so the final scores alone would need a loose
    tolerance. Each stage is instead compared with what `classify` makes of the stage before it.
    """
    encode, sizing = classifier.bundle.manifest.graphs["encode"], classifier.bundle.preprocessing
    session = plain_session(packed.to_bytes(with_stages=True), encode)
    names, settings = ["scores", "unknown", *packed.stages], classifier.settings.replace(views=0)
    same, differences = 0, []
    for image in images:
        picture = fit(cut_to(image, classifier.enrolment.header.region), sizing)
        given = np.asarray(image) if "picture" in packed.stages else picture
        outputs = session.run(None, {"image": given[None]})
        found = {name: rows[0] for name, rows in zip(names, outputs, strict=True)}
        own_picture = found.get("picture", picture)
        off = np.abs(own_picture.astype(int) - picture) > 1
        _expect("resize", float(off.mean()), _PIXEL_TOLERANCE)

        with classifier.chain.locked() as chain:
            (embedded,) = chain.embed([PreparedImage(own_picture, None)], settings)
        # Both runtimes may be a probe's tolerance from the original model, on opposite sides.
        tolerance = 2 * probe_tolerance(encode, chain.run_info.precisions["encode"])
        _expect("encoder", relative_error(found["features"], embedded.features[0]), tolerance)

        (from_features,) = classifier.predictor.results([found["features"][None]])
        _expect(
            "head", _difference(found["scores"], from_features.scores.values()), _SCORE_TOLERANCE
        )
        if boundary := classifier.predictor.boundary(classifier.threshold):
            expected = boundary[0].measure(unit(found["features"][None])).item()
            error = abs(as_novelty(found["distance"].item()) - as_novelty(expected))
            _expect("distance", error, _SCORE_TOLERANCE)

        with progress.hidden():
            (whole,) = classifier.classify(classifier.read([image]))
        best = classifier.classes[found["scores"].argmax()]
        same += whole.label == (UNKNOWN if found["unknown"] else best)
        differences.append(_difference(found["scores"], whole.scores.values()))
    return PackingCheck(len(differences), same, max(differences))


def _difference(found: np.ndarray, expected: Iterable[float]) -> float:
    return float(np.abs(found - np.array(list(expected))).max())


def _expect(stage: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise NumericalError(
            f"The packed model's {stage} is off by {error:.2g} from that of `classify`, past the "
            f"tolerance of {tolerance:.2g}, so no file was written. Upgrade ONNX Runtime, or "
            "export the bundle with --precision fp32."
        )
