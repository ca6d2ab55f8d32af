"""The served classes, with the one thread that owns the device and the one that changes them."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from onesdaug.bundle.settings import Settings
from onesdaug.errors import BackendError, InputError, NumericalError
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import EnrolledExample
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.knowledge import missing_names
from onesdaug.fewshot.prediction import Prediction
from onesdaug.fewshot.predictor import Predictor, describe
from onesdaug.runtime.chain import Chain, PreparedImage
from onesdaug.server.decoder import DecodingLanes
from onesdaug.server.lanes import Lane, LaneJob, Rank
from onesdaug.server.metrics import Metrics


class NotReadyError(InputError):
    """A request to classify came while fewer than two classes were enrolled."""


@dataclass(eq=False)
class _Query(LaneJob[list[Prediction]]):
    predictor: Predictor
    images: list[PreparedImage]
    answer: Callable[[_Query], None]

    def run(self) -> None:
        self.answer(self)


class Service:
    """Runs queries and new examples on the device, a batch at a time, and keeps the enrolment.

    Changes are applied one at a time on a thread of their own, so no query waits for the disk.
    """

    def __init__(self, chain: Chain, settings: Settings, enrolment: Enrolment, path: Path) -> None:
        self.chain = chain
        self.settings = settings
        self.enrolment = enrolment
        self.metrics = Metrics(lambda: self.counts(self.enrolment))
        self.failure: str | None = None
        """The device's error message, if its latest work failed."""
        self._path = path
        self._head = head_of(chain.bundle, settings)
        self._predictor = Predictor.if_ready(self._head, settings, enrolment)
        chain.warm_up(settings)
        self.about = describe(chain, settings)
        self.decoding = DecodingLanes()
        self._jobs, self._changes = Lane("device"), Lane("changes")

    def close(self) -> None:
        """Drop the waiting work, and wait for that which has started."""
        for threads in (self._changes, self._jobs, self.decoding):
            threads.close()

    def predictor(self) -> Predictor:
        """Return the current predictor, or raise `NotReadyError` if there are too few classes."""
        if self._predictor is None:
            raise NotReadyError(self.obstacle)
        return self._predictor

    @property
    def obstacle(self) -> str | None:
        """Why it cannot classify now, or None if it can."""
        if self._predictor is None:
            return (
                f"Classifying needs two classes, and {len(self.enrolment.counts)} are enrolled. "
                "POST examples to /classes/NAME."
            )
        return "The device failed. The server's log has the cause." if self.failure else None

    def counts(self, enrolment: Enrolment) -> dict[str, int]:
        """Return each class's number of examples, including an adapted head's own classes."""
        return dict.fromkeys(self._head.own_classes, 0) | enrolment.counts

    def listing(self, enrolment: Enrolment) -> dict[str, list[dict[str, str]]]:
        """Return each class's examples by name and id, including an adapted head's own classes."""
        return {name: [] for name in self._head.own_classes} | enrolment.listing()

    def classify(
        self, rank: Rank, predictor: Predictor, images: list[PreparedImage]
    ) -> Future[list[Prediction]]:
        """Queue up to a batch of images, and return the future of their predictions."""
        return self._jobs.add(_Query(rank, predictor, images, self._answer_with_others))

    def encode(
        self, rank: Rank, examples: list[tuple[EnrolledExample, PreparedImage]]
    ) -> Future[Enrolment]:
        """Queue up to a batch of examples. The future has them ready for `Enrolment.joined`."""

        def encoded() -> Enrolment:
            try:
                return self.enrolment.encoded(self.chain, examples)
            except BackendError as error:
                self.failure = str(error)
                raise

        return self._jobs.call(rank, encoded)

    def read_names(self, rank: Rank, label: str) -> Future[dict[str, np.ndarray]]:
        """Return the future of the vectors of names that adding to the class `label` calls for."""
        enrolment = self.enrolment
        if not self.chain.bundle.reads_names:  # Do not wait for the device.
            nothing: Future[dict[str, np.ndarray]] = Future()
            nothing.set_result({})
            return nothing
        classes = [*enrolment.counts, label]
        return self._jobs.call(
            rank, lambda: enrolment.name_vectors | missing_names(enrolment, self.chain, classes)
        )

    def check_changeable(self) -> None:
        """Raise `FixedClassesError` if the head does not learn from examples."""
        self._head.check_learns("Adapt again, or start the server with --head prototype.")

    def change(self, apply: Callable[[Enrolment], Enrolment]) -> Future[Enrolment]:
        """Queue a change to the enrolment. Its future resolves once the result is on disk."""

        def changed() -> Enrolment:
            enrolment = apply(self.enrolment)
            predictor = Predictor.if_ready(self._head, self.settings, enrolment)
            enrolment = predictor.stored_in(enrolment) if predictor else enrolment
            enrolment.save(self._path)  # Save it before any reply reports it or uses it.
            self.enrolment, self._predictor = enrolment, predictor
            return enrolment

        self.check_changeable()
        return self._changes.call(Rank(0, time.monotonic()), changed)

    def _answer_with_others(self, first: _Query) -> None:
        """Run a query with the waiting ones that fit in its batch, without waiting for more."""
        queries, room = [first], self.chain.batch_size - len(first.images)

        def fits(query: _Query) -> bool:
            return query.predictor is first.predictor and len(query.images) <= room

        while other := self._jobs.take_along(_Query, fits):
            queries.append(other)
            room -= len(other.images)
        self._answer(queries)

    def _answer(self, queries: list[_Query]) -> None:
        images = [image for query in queries for image in query.images]
        try:
            predictions = iter(list(queries[0].predictor.predict(self.chain, images)))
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
                query.result.set_result(list(islice(predictions, len(query.images))))
