"""Testing an enrolment on a fixed set of labelled images, as `onesdaug eval --classes` does."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onesdaug.bundle import Bundle
from onesdaug.evaluation.fixed_set import Outcome, SetFigures, figures_of
from onesdaug.fewshot.enrolment_file import image_id
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.predictor import describe
from onesdaug.inputs.datasets import Dataset, plain_name
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.reading import read_beforehand
from onesdaug.progress import Progress
from onesdaug.reports.mistakes import MistakesReport
from onesdaug.runtime.chain import PreparedImage, prepare
from onesdaug.workflows.running import RunOptions, open_classifier


@dataclass(frozen=True)
class ClassesTest:
    """The result of testing an enrolment, and how it was made."""

    bundle: Bundle
    about: dict[str, object]
    fit: HeadFit
    figures: SetFigures
    warnings: list[str]

    def document(self) -> dict[str, object]:
        """Return the JSON document of `onesdaug eval --classes`."""
        return self.about | self.figures.model_dump() | {"warnings": self.warnings}


def evaluate_classes(
    file: Path,
    data: Dataset,
    bundle_folder: Path,
    changes: Mapping[str, object],
    run: RunOptions,
    *,
    threshold: float | None = None,
    report: Path | None = None,
    examples: Dataset | None = None,
    progress: Progress,
) -> ClassesTest:
    """Classify `data` as `classify` would, and work out the figures.

    `report` is a page to write. `examples` says where the examples are, if they have been moved.
    """
    opened = open_classifier(file, bundle_folder, changes, threshold, progress)
    bundle, enrolment, predictor = opened.bundle, opened.enrolment, opened.predictor
    header, settings, threshold = enrolment.header, predictor.settings, opened.threshold
    depth, enrolled = data.bit_depth or header.bit_depth, set(predictor.classes)
    seen = {"examples": header.examples, "validation images": header.validation}
    kinds = {entry.id: kind for kind in reversed(seen) for entry in seen[kind]}
    page = MistakesReport(header, examples) if report else None
    outcomes, waiting = list[Outcome](), deque[tuple[str, PreparedImage]]()
    overlaps: dict[str, list[Path]] = {}

    def read(path: Path) -> tuple[str, PreparedImage]:
        image = load_image(path, depth)
        return image_id(image), prepare(bundle, image, settings)

    def images() -> Iterator[PreparedImage]:
        for one in decoded:
            waiting.append(one)
            yield one[1]

    truths = (label for label, paths in data.classes.items() for _ in paths)
    by_novelty = threshold is None and predictor.measures_novelty
    with (
        read_beforehand(data.paths, read, progress) as (total, decoded),
        run.open_chain(bundle, progress) as chain,
    ):
        enrolment.note_precision(chain, file, progress)
        about = describe(chain, settings, predictor.fit)
        for path, truth, one in zip(
            data.paths, truths, predictor.predict(chain, images()), strict=True
        ):
            progress.update("classifying", len(outcomes), total)
            strangeness = one.novelty if by_novelty and one.novelty is not None else one.distance
            answer = one.label, one.scores[one.label], strangeness, one.is_unknown(threshold)
            outcomes.append(outcome := Outcome(path, truth, *answer, one.nearest))
            id, image = waiting.popleft()
            if id in kinds:
                overlaps.setdefault(kinds[id], []).append(path)
            judged = threshold is not None or header.accept
            wrong = one.label != truth if truth in enrolled else judged and not outcome.unknown
            if page and wrong and image.for_encoder is not None:
                page.add(outcome, image.for_encoder)

    score = "novelty" if by_novelty else "distance"
    limit = predictor.fit.novelty_limit if by_novelty else threshold
    figures = figures_of(outcomes, predictor.classes, score, limit)
    warnings = [*_doubts(data, predictor.classes, overlaps)]
    about |= {"classes": str(file), "dataset": str(data.origin)}
    if page and report:
        progress.update("writing the report")
        warnings += page.write(report, figures, about, predictor.fit, warnings, bundle)
    return ClassesTest(bundle, about, predictor.fit, figures, warnings)


def _doubts(data: Dataset, classes: list[str], overlaps: dict[str, list[Path]]) -> Iterator[str]:
    for kind, paths in overlaps.items():
        yield (
            f"{len(paths):,} test images are {kind} too, such as {paths[0]}, which flatters these "
            "figures. Test on other photos."
        )
    others = sorted(data.classes.keys() - set(classes))
    spellings = {plain_name(name): name for name in classes}
    if twins := [name for name in others if plain_name(name) in spellings]:
        yield (
            f"{twins[0]!r} counts as a class that is not enrolled, though "
            f"{spellings[plain_name(twins[0])]!r} is ({len(twins):,} such names in all). If they "
            "are one class, spell them alike."
        )
    elif len(others) == len(data.classes):
        yield (
            f"None of these classes is enrolled, so there is no accuracy. They have names such as "
            f"{others[0]!r}, and the enrolled ones {classes[0]!r}."
        )
