"""Classifying the queries of one episode, as `onesdaug infer` does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onesdaug.bundle.settings import Settings
from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.classifier import OnViews
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.result import Result
from onesdaug.inputs.episodes import Episode, EpisodeImage
from onesdaug.inputs.reader import Source


@dataclass(frozen=True)
class EpisodeResult:
    """The prediction for each query of an episode, and how they were made."""

    episode: Episode
    settings: Settings
    about: dict[str, Any]
    """What `FewShotClassifier.describe` says of the run."""
    fit: HeadFit
    answers: list[tuple[EpisodeImage, Result[str]]]

    @property
    def accuracy(self) -> float | None:
        """The percentage of the labelled queries that are right, or None if none has a label."""
        return self._percent_right(lambda prediction: prediction.label)

    @property
    def plain_accuracy(self) -> float | None:
        """The accuracy that the same head has without views."""
        return self._percent_right(lambda prediction: prediction.plain_label)

    def document(self) -> dict[str, object]:
        """Return the JSON document of `onesdaug infer`."""
        predictions = [{**p.document(), "true_label": q.label} for q, p in self.answers]
        accuracies = {"accuracy": self.accuracy, "plain_accuracy": self.plain_accuracy}
        return self.about | accuracies | {"predictions": predictions}

    def _percent_right(self, answer: Callable[[Result[str]], str]) -> float | None:
        marks = [answer(p) == query.label for query, p in self.answers if query.label is not None]
        return 100 * sum(marks) / len(marks) if marks else None


def infer(
    episode: Episode, empty: FewShotClassifier, on_views: OnViews | None = None
) -> EpisodeResult:
    """Add an episode's support to a classifier that has no examples, and classify its queries."""
    empty.bundle.check_trained(empty.settings)
    reader = replace(empty.reader, bit_depth=episode.reader.bit_depth, exact_labels=True)
    classifier = replace(empty, reader=reader, class_order=episode.classes, threshold="off")
    # Light views are in no paper's protocol, so with them this is the classifier of `enroll`.
    classifier = replace(classifier, as_published=not empty.settings.has_light_views)
    if not empty.head.uses_names:  # The text tower then need not load.
        unnamed = Enrolment.empty(empty.bundle, empty.settings.replace(names=False))
        classifier = replace(classifier, enrolment=unnamed)
    queries = classifier.read([Source(one.path, name=one.name) for one in episode.queries])
    if classifier.head.own_classes:
        classifier.reader.check(one.path for one in episode.support)
    else:
        support = [Source(one.path, one.label) for one in episode.support]
        classifier = classifier.add(support, on_views=on_views)
    about, results = classifier.describe(), classifier.classify(queries, on_views)
    answers = list(zip(episode.queries, results, strict=True))
    return EpisodeResult(episode, classifier.settings, about, classifier.predictor.fit, answers)
