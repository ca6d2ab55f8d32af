"""Comparing a packed model with `classify`, one stage at a time.

A grey level of rounding can change a close answer, so the final scores alone would need a loose
tolerance. Each stage is instead compared with what `classify` makes of the stage before it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.classifier import Classifier
from onesdaug.engines.compare import relative_error
from onesdaug.engines.loading import probe_tolerance
from onesdaug.engines.ort import plain_session
from onesdaug.errors import NumericalError
from onesdaug.fewshot.result import UNKNOWN
from onesdaug.fewshot.unknown import as_novelty
from onesdaug.fewshot.vectors import unit
from onesdaug.inputs.images import fit
from onesdaug.inputs.region import cut_to
from onesdaug.packing.model import PackedModel
from onesdaug.runtime.chain import PreparedImage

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
    packed: PackedModel, classifier: Classifier, images: Iterable[Image.Image]
) -> PackingCheck:
    """Run the model in ONNX Runtime, and raise `NumericalError` if any stage disagrees."""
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

        with classifier.chain.turn() as chain:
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
            (whole,) = classifier.classify([image])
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
