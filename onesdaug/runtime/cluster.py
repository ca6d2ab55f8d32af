"""Sharing work among several GPUs: on Ray Data, with one loaded bundle on each."""

from __future__ import annotations

import logging
import math
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from onesdaug import __version__, progress
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Target
from onesdaug.engines.table import backend_info
from onesdaug.errors import BackendError, InputError, OnesdaugError, require
from onesdaug.runtime.chain import Chain, RunInfo
from onesdaug.runtime.shared import DeviceOptions

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
Job = Callable[[Chain, Sequence[T]], Iterable[R]]
ATTEMPTS = 3
_REMEDY = (
    "Finished work is kept, so run the command again, with fewer --workers or a lower --batch-size "
    "if memory ran out."
)
_BATCHES_A_TASK = 8


class Workers(Protocol):
    """Something that runs jobs on a loaded bundle: one `Chain`, or a cluster of them."""

    @property
    def bundle(self) -> Bundle:
        """The bundle that every worker has loaded."""

    @property
    def run_info(self) -> RunInfo:
        """The backend, device, files and precisions that the workers run with."""

    def map(self, job: Job[T, R], items: Sequence[T]) -> Iterable[R]:
        """Run a job over the items, and give its results in any order.

        A job may run twice, so it must return its results and write nothing.
        """


def _open_on_worker(bundle: Bundle, options: DeviceOptions, version: str) -> Chain:
    """Open the chain on a worker, which must have the same onesdaug and the same bundle."""
    if version != __version__:
        raise BackendError(
            f"A worker has onesdaug {__version__}, and not {version}. Install the same one on "
            "every node."
        )
    if Bundle.open(bundle.folder) != bundle:
        raise InputError(
            f"A worker finds another bundle at {bundle.folder}. Put the same one at that path on "
            "every node."
        )
    return options.open(bundle)


def _outcome(work: Callable[[], Iterable[object]]) -> tuple[list[object], OnesdaugError | None]:
    """Return the results of `work` so far, and any `OnesdaugError` that stopped it.

    Our own errors travel as results, since Ray would bury them in tracebacks.
    """
    results = []
    try:
        for result in work():
            results.append(result)
    except OnesdaugError as error:
        return results, error
    return results, None


def _describe(open_chain: Callable[[], Chain]) -> tuple[list[object], OnesdaugError | None]:
    def work() -> Iterator[object]:
        with open_chain() as chain:
            yield from (chain.run_info, chain.batch_size)

    return _outcome(work)


class _Attempts:
    """A Ray actor that limits each task's attempts.

    Ray Data restarts workers without end, even for a task that kills every one.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._counts = Counter[int]()

    def allows(self, task: int) -> bool:
        self._counts[task] += 1
        return self._counts[task] <= self._most


class _Actor:
    def __init__(self, open_chain: Callable[[], Chain], job: Job[Any, Any], attempts: Any) -> None:
        self._open, self._job, self._attempts = open_chain, job, attempts
        self._chain: Chain | None = None

    def __call__(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        import ray

        def run(task: int, items: bytes) -> bytes:
            def work() -> Iterable[object]:
                if not ray.get(self._attempts.allows.remote(task)):
                    raise BackendError(f"Several workers died on the same images. {_REMEDY}")
                self._chain = self._chain or self._open()
                return self._job(self._chain, pickle.loads(items))

            outcome = _outcome(work)
            return pickle.dumps((*outcome, self._chain and self._chain.run_info))

        return {"outcome": np.array(list(map(run, rows["task"], rows["items"])), object)}


class _Cluster:
    def __init__(self, bundle: Bundle, options: DeviceOptions) -> None:
        import ray

        self.bundle, anywhere = bundle, replace(bundle, folder=bundle.folder.resolve())
        self._open = partial(_open_on_worker, anywhere, options, __version__)
        self._count, self._needs = _shares(
            options.backend or bundle.manifest.target, options.workers, ray.cluster_resources()
        )
        found, error = ray.get(ray.remote(_describe).options(**self._needs).remote(self._open))
        if error:
            raise error
        self.run_info: RunInfo = found[0]
        self._batch_size: int = found[1]
        log.info(f"Running on Ray: {self._count} workers, each on {self.run_info.backend}.")

    def map(self, job: Job[T, R], items: Sequence[T]) -> Iterator[R]:
        import ray.data

        if not items:
            return
        size = min(self._batch_size * _BATCHES_A_TASK, math.ceil(len(items) / (4 * self._count)))
        starts = range(0, len(items), size)
        rows = [{"task": i, "items": pickle.dumps(items[i : i + size])} for i in starts]
        attempts = ray.remote(_Attempts).options(num_cpus=0).remote(ATTEMPTS)
        outcomes = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
            _Actor,
            fn_constructor_args=(self._open, job, attempts),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(self._count, len(rows))),
            **self._needs,
        )
        seen = {(self.run_info.device, self.run_info.precision())}
        for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
            for results, error, theirs in map(pickle.loads, batch["outcome"]):
                if theirs and (theirs.backend, theirs.files) != (
                    self.run_info.backend,
                    self.run_info.files,
                ):
                    raise BackendError(
                        f"One worker runs on {self.run_info.backend} and another on "
                        f"{theirs.backend}. Give every node the same GPU libraries."
                    )
                if theirs and (theirs.device, theirs.precision()) not in seen:
                    seen.add((theirs.device, theirs.precision()))
                    log.warning(
                        f"Workers differ: some results come from {theirs.device}, "
                        f"in {theirs.precision()}."
                    )
                yield from results
                if error:
                    raise error


def _shares(
    target: Target, count: int | None, resources: dict[str, float]
) -> tuple[int, dict[str, int]]:
    """Return the number of workers, and the Ray resources that each takes.

    More workers than fit are refused, since Ray would wait for them for ever.
    """
    gpus, cpus = (int(resources.get(name, 0)) for name in ("GPU", "CPU"))
    device = backend_info(target).device
    if device == "gpu" or (device == "either" and gpus):
        if (count or 1) > gpus:
            raise InputError(
                f"Each {target} worker needs a GPU, and Ray finds {gpus}. Lower --workers, check "
                "`ray status`, or add --backend cpu."
            )
        return count or gpus, {"num_gpus": 1, "num_cpus": min(1, cpus // (count or gpus))}
    if (count or 1) > cpus:
        raise InputError(f"Each worker needs a core, and Ray finds {cpus}. Lower --workers.")
    return count or cpus, {"num_cpus": 1}


def open_workers(bundle: Bundle, options: DeviceOptions) -> AbstractContextManager[Workers]:
    """Open the bundle on Ray if `ray` or `workers` is given, and otherwise in this process."""
    on_ray = options.ray is not None or options.workers is not None
    return _open_cluster(bundle, options) if on_ray else options.open(bundle)


@contextmanager
def _open_cluster(bundle: Bundle, options: DeviceOptions) -> Iterator[Workers]:
    """Connect to Ray, and yield workers that each load the bundle.

    `local` starts a cluster for this run, which listens on loopback only and asks for a token.
    """
    address = options.ray or "local"
    require("ray", "Running on several workers")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Silence each run's warning that its actors' arguments might be lost. Ray Data keeps them.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":
        keep_ray_private()
    progress.update("starting Ray")
    import ray
    import ray.data

    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    with redirect_stdout(sys.stderr):  # Standard output is for results.
        try:
            ray.init(
                address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **(local if address == "local" else {}),
            )
        except (OSError, ValueError, RuntimeError) as error:
            ray.shutdown()
            raise BackendError(
                f"Cannot use Ray at {address!r}: {error}\nCheck `ray status`, or give --ray local."
            ) from error
        try:
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
            yield _Cluster(bundle, options)
        except ray.exceptions.RayError as error:
            last = str(error).strip().splitlines()[-1]
            raise BackendError(f"A worker failed: {last}\n{_REMEDY}") from error
        finally:
            ray.shutdown()


def keep_ray_private() -> None:
    """Have Ray listen only on loopback, and ask for a token. Call it before Ray is imported."""
    # Despite its name, this applies on Linux too: Ray otherwise replaces the loopback address by
    # that of the network.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.setdefault("RAY_AUTH_MODE", "token")
