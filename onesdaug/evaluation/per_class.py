"""Testing an enrolment on a fixed set of labelled images, as `onesdaug eval --classes` does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path

import numpy as np

from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.images import ImageStream
from onesdaug.errors import InputError
from onesdaug.evaluation.fixed_set import Outcome, SetFigures, figures_of
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.labels import lookalikes


@dataclass(frozen=True)
class ClassesTest:
    """The result of testing an enrolment, and how it was made."""

    about: dict[str, object]
    fit: HeadFit
    figures: SetFigures
    warnings: list[str]

    def document(self) -> dict[str, object]:
        """Return the JSON document of `onesdaug eval --classes`."""
        return self.about | self.figures.model_dump() | {"warnings": self.warnings}


def evaluate_classes(
    classifier: FewShotClassifier,
    data: Dataset,
    on_mistake: Callable[[Outcome, np.ndarray], None] | None = None,
) -> ClassesTest:
    """Classify a labelled dataset, and work out the figures.

    `on_mistake` is given each wrong answer, with the square picture that the encoder saw.
    """
    header, predictor = classifier.enrolment.header, classifier.predictor
    data = data.spelt_like(set(predictor.classes))
    threshold, uncached = classifier.threshold, replace(classifier, cache=None)
    seen = {"examples": header.examples, "validation images": header.validation}
    kinds = {entry.id: kind for kind in reversed(seen) for entry in seen[kind]}
    enrolled, judged = set(predictor.classes), threshold != "off"
    outcomes, overlaps = list[Outcome](), dict[str, list[Path]]()
    images, asked = tee(classifier.read(data.sources, identify=True))
    about = classifier.describe() | {"classes": str(classifier.origin), "dataset": str(data.origin)}
    for result, image in zip(
        classifier.classify(ImageStream(asked, len(data.paths))), images, strict=True
    ):
        truth = str(image.label)
        outcomes.append((truth, replace(result, scores={result.best_label: result.best_score})))
        if image.id in kinds:
            overlaps.setdefault(kinds[image.id], []).append(Path(str(image.path)))
        wrong = result.best_label != truth if truth in enrolled else judged and not result.unknown
        if on_mistake and wrong:
            (shown,) = [image] if image.prepared else uncached.read([str(image.path)])
            assert shown.prepared is not None
            on_mistake(outcomes[-1], np.asarray(shown.prepared.for_encoder))
    if not outcomes:
        raise InputError(f"None of the images in {data.origin} can be read. Give others.")
    score, limit = "novelty", predictor.fit.novelty_limit if judged else None
    if not isinstance(threshold, str):
        score, limit = "distance", threshold
    figures = figures_of(outcomes, predictor.classes, score, limit)
    return ClassesTest(about, predictor.fit, figures, [*_doubts(data, predictor.classes, overlaps)])


def _doubts(data: Dataset, classes: list[str], overlaps: dict[str, list[Path]]) -> Iterator[str]:
    for kind, paths in overlaps.items():
        yield (
            f"{len(paths):,} test images are {kind} too, such as {paths[0]}, which flatters these "
            "figures. Test on other photos."
        )
    others = sorted(data.classes.keys() - (known := set(classes)))
    groups = [set(group) for group in lookalikes([*classes, *others])]
    if twins := [
        (min(one - known), min(one & known)) for one in groups if one - known and one & known
    ]:
        yield (
            f"{twins[0][0]!r} counts as a class that is not enrolled, though {twins[0][1]!r} is "
            f"({len(twins):,} such names in all). If they are one class, spell them alike."
        )
    elif len(others) == len(data.classes):
        yield (
            f"None of these classes is enrolled, so there is no accuracy. They have names such as "
            f"{others[0]!r}, and the enrolled ones {classes[0]!r}."
        )
