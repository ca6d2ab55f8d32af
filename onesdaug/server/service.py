"""The one thread that owns the device. It batches queries, and applies changes one at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from onesdaug.bundle.settings import Settings
from onesdaug.errors import BackendError, InputError, NumericalError
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.predictor import Prediction, Predictor, describe
from onesdaug.runtime.chain import Chain, PreparedImage
from onesdaug.server.metrics import Metrics


class NotReadyError(InputError):
    """A request to classify came while fewer than two classes were enrolled."""


@dataclass(frozen=True)
class _Query:
    images: list[PreparedImage]
    result: Future[list[Prediction]] = field(default_factory=Future)


@dataclass(frozen=True)
class _Change:
    apply: Callable[[Enrolment], Enrolment]
    result: Future[Enrolment] = field(default_factory=Future)


class Service:
    """A queue of queries and enrolment changes, which one thread runs on the device.

    Work is done in the order that it came, so a query sees every change that preceded it.
    """

    def __init__(self, chain: Chain, settings: Settings, enrolment: Enrolment, path: Path) -> None:
        self.chain = chain
        self.settings = settings
        self.enrolment = enrolment
        self.metrics = Metrics(
            lambda: dict.fromkeys(self._head.own_classes, 0) | self.enrolment.counts
        )
        self.failure: str | None = None
        """The device's error message, if its latest work failed."""
        self._path = path
        self._head = head_of(chain.bundle, settings)
        self._predictor = Predictor.if_ready(self._head, settings, enrolment)
        chain.warm_up(settings)
        self.about = describe(chain, settings)
        self._jobs: deque[_Query | _Change] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="device", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Finish what has been queued, and stop the thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def predictor(self) -> Predictor:
        """Return the current predictor, or raise `NotReadyError` if there are too few classes."""
        if self._predictor is None:
            raise NotReadyError(
                f"Classifying needs two classes, and {len(self.enrolment.counts)} are enrolled. "
                "POST examples to /classes/NAME."
            )
        return self._predictor

    def listing(self) -> dict[str, list[dict[str, str]]]:
        """Return each class's examples by name and id, including an adapted head's own classes."""
        return {name: [] for name in self._head.own_classes} | self.enrolment.listing()

    def classify(self, images: list[PreparedImage]) -> Future[list[Prediction]]:
        """Queue images to be classified, and return the future of their predictions."""
        self._add(query := _Query(images))
        return query.result

    def change(self, apply: Callable[[Enrolment], Enrolment]) -> Future[Enrolment]:
        """Queue a change to the enrolment. Its future resolves once the result is on disk."""
        self._head.check_learns("Adapt again, or start the server with --head prototype.")
        self._add(change := _Change(apply))
        return change.result

    def _add(self, job: _Query | _Change) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def _work(self) -> None:
        while jobs := self._take():
            wanted = [job for job in jobs if job.result.set_running_or_notify_cancel()]
            if queries := [job for job in wanted if isinstance(job, _Query)]:
                self._answer(queries)
            for change in (job for job in wanted if isinstance(job, _Change)):
                self._apply(change)

    def _take(self) -> list[_Query | _Change]:
        """Wait for work, then take one change, or the queued queries that fit in a batch.

        It does not wait for more queries to fill the batch. It returns nothing once the service is
        closed and the queue is empty.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            taken: list[_Query | _Change] = []
            room = self.chain.batch_size
            while self._jobs and isinstance(first := self._jobs[0], _Query):
                room -= len(first.images)
                if taken and room < 0:
                    break
                taken.append(self._jobs.popleft())
            return taken or ([self._jobs.popleft()] if self._jobs else [])

    def _answer(self, queries: list[_Query]) -> None:
        images = [image for query in queries for image in query.images]
        try:
            predictions = iter(list(self.predictor().predict(self.chain, images)))
        except Exception as error:
            if isinstance(error, NumericalError) and len(queries) > 1:
                for query in queries:  # One image that overflows must not fail its neighbours.
                    self._answer([query])
                return
            self._failed(error, *queries)
        else:
            self.failure = None
            self.metrics.batches.observe(len(images))
            for query in queries:
                query.result.set_result(list(islice(predictions, len(query.images))))

    def _apply(self, change: _Change) -> None:
        try:
            enrolment = change.apply(self.enrolment)
            predictor = Predictor.if_ready(self._head, self.settings, enrolment)
            enrolment.save(self._path)  # Save it before any reply reports it or uses it.
        except Exception as error:
            self._failed(error, change)
        else:
            self.enrolment, self._predictor = enrolment, predictor
            change.result.set_result(enrolment)

    def _failed(self, error: Exception, *jobs: _Query | _Change) -> None:
        if isinstance(error, BackendError):
            self.failure = str(error)
        for job in jobs:
            job.result.set_exception(error)
