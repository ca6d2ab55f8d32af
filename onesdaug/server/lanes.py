"""Threads that take small requests first, so that a large one cannot hold the others up."""

from __future__ import annotations

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
J = TypeVar("J", bound="LaneJob[Any]")
_OLDEST_EVERY = 4
"""One turn in this many goes to the oldest request, so that small ones cannot starve it."""


class Rank(NamedTuple):
    """A request's place in a lane. All the jobs of one request share it."""

    size: int
    """The work of the whole request, in any unit that is the same throughout a lane."""
    arrival: float


@dataclass(eq=False)
class LaneJob(ABC, Generic[T]):
    """One turn's work for a request. Cancelling `result` drops it, unless it has started."""

    rank: Rank
    result: Future[T] = field(default_factory=Future, init=False)

    @abstractmethod
    def run(self) -> None:
        """Do the work, and put its value or its error in `result`."""


@dataclass(eq=False)
class _FunctionJob(LaneJob[T]):
    work: Callable[[], T]

    def run(self) -> None:
        try:
            self.result.set_result(self.work())
        except Exception as error:
            _free_locals(error)
            self.result.set_exception(error)


def _free_locals(error: BaseException | None) -> None:
    """Free what the failed calls held, such as half a decoded image, which an error keeps alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Lane:
    """A pool of threads that runs the job of the smallest request next."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._waiting: list[LaneJob[Any]] = []
        self._turns = 0

    def __len__(self) -> int:
        return sum(not job.result.cancelled() for job in self._waiting)

    def add(self, job: LaneJob[T]) -> Future[T]:
        """Queue a job, and return the future of its result."""
        with self._lock:
            self._waiting.append(job)
        self._pool.submit(self._take_turn)
        return job.result

    def call(self, rank: Rank, work: Callable[[], T]) -> Future[T]:
        """Queue a function, and return the future of its result."""
        return self.add(_FunctionJob(rank, work))

    def pop_batchable(self, kind: type[J], fits: Callable[[J], bool]) -> J | None:
        """Hand the running job a waiting one that `fits`, which it must then finish too."""
        with self._lock:
            jobs = [job for job in self._waiting if isinstance(job, kind) and fits(job)]
            return self._start(sorted(jobs, key=lambda job: job.rank))

    def close(self) -> None:
        """Drop the waiting jobs, and wait for those that have started."""
        self._pool.shutdown(cancel_futures=True)

    def _take_turn(self) -> None:
        with self._lock:
            self._turns += 1
            oldest = self._turns % _OLDEST_EVERY == 0
            job = self._start(
                sorted(self._waiting, key=lambda job: (job.rank.arrival,) if oldest else job.rank)
            )
        if job:
            job.run()

    def _start(self, jobs: list[J]) -> J | None:
        """Take the first of these jobs that is still wanted."""
        for job in jobs:
            self._waiting.remove(job)
            if job.result.set_running_or_notify_cancel():
                return job
        return None
