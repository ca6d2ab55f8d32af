"""The answers to an episode's queries, and their accuracy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.prediction import Prediction
from onesdaug.inputs.episodes import Episode, EpisodeImage
from onesdaug.runtime.chain import RunInfo


@dataclass(frozen=True)
class EpisodeResult:
    """The prediction for each query of an episode, and how they were made."""

    episode: Episode
    run_info: RunInfo
    settings: Settings
    about: dict[str, object]
    """What `predictor.describe` says of the run."""
    fit: HeadFit
    answers: list[tuple[EpisodeImage, Prediction]]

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
        predictions = [p.document(q.name) | {"true_label": q.label} for q, p in self.answers]
        accuracies = {"accuracy": self.accuracy, "plain_accuracy": self.plain_accuracy}
        return self.about | accuracies | {"predictions": predictions}

    def _percent_right(self, answer: Callable[[Prediction], str]) -> float | None:
        marks = [answer(p) == query.label for query, p in self.answers if query.label is not None]
        return 100 * sum(marks) / len(marks) if marks else None
