"""The served classes, with the one thread that owns the device and the one that changes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.enrolment import EncodedExamples
from onesdaug.classifier.enrolment_lock import LockedEnrolment, Named
from onesdaug.classifier.example_encoder import ExampleEncoder
from onesdaug.classifier.images import ImageStream, InputImage
from onesdaug.errors import BackendError, InputError, NumericalError
from onesdaug.fewshot.result import Result
from onesdaug.server.decoder import DecodingLanes
from onesdaug.server.lanes import Lane, LaneJob, Rank
from onesdaug.server.metrics import Metrics


class NotReadyError(InputError):
    """A request to classify came while no example was enrolled."""


@dataclass(eq=False)
class _Query(LaneJob[list[Result[str]]]):
    classifier: FewShotClassifier
    images: list[InputImage]
    answer: Callable[[_Query], None]

    def run(self) -> None:
        self.answer(self)


class Service:
    """Runs queries and new examples on the device, a batch at a time, and keeps the enrolment.

    Changes are applied one at a time on a thread of their own, so no query waits for the disk.
    """

    def __init__(self, classifier: FewShotClassifier, file: LockedEnrolment | None) -> None:
        self.classifier = classifier.fitted()
        """The current classifier, which each change replaces once it is on disk."""
        self.metrics = Metrics(lambda: class_counts(self.classifier))
        self.failure: str | None = None
        """The device's error message, if its latest work failed."""
        self._file = file
        """None if the classes cannot be changed."""
        with classifier.chain.locked() as chain:
            chain.warm_up(classifier.settings)
            self.batch_size = chain.batch_size
        self.about = classifier.describe()
        self.decoding = DecodingLanes()
        self._jobs, self._changes = Lane("device"), ThreadPoolExecutor(1, "changes")

    def close(self) -> None:
        """Drop the waiting work, and wait for that which has started."""
        self._changes.shutdown(cancel_futures=True)
        self._jobs.close()
        self.decoding.close()

    def ready(self, threshold: str | None) -> FewShotClassifier:
        """Return the classifier with a request's threshold, or raise if it has no examples."""
        if not (classifier := self.classifier).is_ready:
            raise NotReadyError(self.obstacle)
        return classifier if threshold is None else classifier.with_threshold(threshold)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot classify now, or None if it can."""
        if not self.classifier.is_ready:
            return "Classifying needs examples, and there are none. POST examples to /classes/NAME."
        return "The device failed. The server's log has the cause." if self.failure else None

    def classify(
        self, rank: Rank, classifier: FewShotClassifier, images: list[InputImage]
    ) -> Future[list[Result[str]]]:
        """Queue up to a batch of images, and return the future of their results."""
        return self._jobs.add(_Query(rank, classifier, images, self._answer_with_others))

    def encode(
        self, rank: Rank, examples: list[InputImage], before: Sequence[EncodedExamples]
    ) -> Future[EncodedExamples]:
        """Queue a request's next batch of examples. The future has them ready to `join`."""

        def encoded() -> EncodedExamples:
            try:
                return ExampleEncoder(self.classifier).encode(ImageStream(examples), before=before)
            except BackendError as error:
                self.failure = str(error)
                raise

        return self._jobs.call(rank, encoded)

    def check_changeable(self) -> None:
        """Raise `FixedClassesError` if the head does not learn from examples."""
        self.classifier.head.check_learns("Adapt again, or start the server with --head prototype.")

    def change(
        self, apply: Callable[[FewShotClassifier], FewShotClassifier], removing: Named | None = None
    ) -> Future[FewShotClassifier]:
        """Queue a change to the classifier. Its future resolves once the result is on disk.

        It may drop only the examples that `removing` names.
        """

        def changed() -> FewShotClassifier:
            classifier = apply(self.classifier).fitted()
            assert self._file is not None
            self._file.save(classifier.stored(), removing)  # Before any reply reports or uses it.
            self.classifier = classifier
            return classifier

        self.check_changeable()
        return self._changes.submit(changed)

    def _answer_with_others(self, first: _Query) -> None:
        """Run a query with the waiting ones that fit in its batch, without waiting for more."""
        queries, room = [first], self.batch_size - len(first.images)

        def fits(query: _Query) -> bool:
            ours, theirs = first.classifier, query.classifier
            same = ours.predictor is theirs.predictor and ours.threshold == theirs.threshold
            return same and len(query.images) <= room

        while other := self._jobs.pop_batchable(_Query, fits):
            queries.append(other)
            room -= len(other.images)
        self._answer(queries)

    def _answer(self, queries: list[_Query]) -> None:
        images = [image for query in queries for image in query.images]
        try:
            results = iter(list(queries[0].classifier.classify(ImageStream(images))))
        except Exception as error:
            if isinstance(error, NumericalError) and len(queries) > 1:
                for query in queries:  # One image that overflows must not fail its neighbours.
                    self._answer([query])
                return
            if isinstance(error, BackendError):
                self.failure = str(error)
            for query in queries:
                query.result.set_exception(error)
        else:
            self.failure = None
            self.metrics.batches.observe(len(images))
            for query in queries:
                query.result.set_result(list(islice(results, len(query.images))))


def class_counts(classifier: FewShotClassifier) -> dict[str, int]:
    """Return each class's number of examples, including an adapted head's own classes."""
    return dict.fromkeys(classifier.head.own_classes, 0) | classifier.enrolment.counts
