"""Timing onesdaug and its peers in alternating rounds, for the generator and encoder benches."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onesdaug import progress
from onesdaug.bench import worker
from onesdaug.bench.timing import OURS, BenchJob, Repeats, Round, SystemInfo
from onesdaug.engines.host import cpu_flags, describe_cpu
from onesdaug.errors import InputError, OnesdaugError

_ROUNDS = 3


class SystemRecord(SystemInfo):
    """A system's description, with its load and warm-up times from the first round."""

    load_seconds: float
    warmup_seconds: float


@dataclass(frozen=True)
class BenchRounds:
    """The rounds that every system completed, and the peers that failed."""

    rounds: dict[str, list[Round]]
    """Each system's rounds, with onesdaug first."""
    failures: dict[str, str]
    """Peers that have no rounds, and why."""

    def systems(self) -> dict[str, SystemRecord]:
        """Return each system's description and start-up times, by name."""
        return {
            name: SystemRecord(
                **dict(first.about),
                load_seconds=first.load_seconds,
                warmup_seconds=first.warmup_seconds,
            )
            for name, (first, *_) in self.rounds.items()
        }


def describe_host() -> str:
    """Return one line with the CPU, its instruction sets, the OS and the Python version."""
    cpu = ", ".join(filter(None, [describe_cpu(), " ".join(cpu_flags())]))
    return f"{cpu}; {platform.system()}; Python {platform.python_version()}"


def take_turns(
    jobs: Mapping[str, BenchJob],
    repeats: int | None,
    rounds: int | None,
    optimum_python: Path | None = None,
) -> BenchRounds:
    """Time the systems in turn, spreading `repeats` runs over the rounds. onesdaug goes first."""
    has_peers = len(jobs) > 1
    rounds = rounds or (_ROUNDS if has_peers else 1)
    rounds = min(rounds, repeats or rounds)
    found: dict[str, list[Round]] = {name: [] for name in jobs}
    failures, like_ours = {}, dict[str, object]()
    for number in range(rounds):
        # Reverse the order each round, so that a drift in the machine's speed affects all alike.
        for name in list(found)[:: -1 if number % 2 else 1]:
            turn = {"repeats": _share(repeats, number, rounds), "first_round": not number}
            job = jobs[name].model_copy(update=turn | like_ours)
            python = optimum_python if name == "optimum" else None
            try:
                for task in worker.PREPARATIONS.get(name, ()) if job.first_round else ():
                    progress.update(task)
                    where = python if task == worker.EXPORT_MODELS else None
                    worker.run_apart(job.model_copy(update={"system": task}), where)
                if has_peers:
                    progress.update(f"round {number + 1} of {rounds}: {name}")
                # Libraries read their number of threads once, as they are imported.
                apart = has_peers or job.threads
                done = worker.run_apart(job, python) if apart else worker.run_here(job)
            except OnesdaugError as error:
                if name == OURS or isinstance(error, InputError):
                    raise
                failures[name] = str(error)
                del found[name]
            else:
                assert done is not None
                found[name].append(done)
                like_ours = {"on_gpu": done.about.on_gpu, "batch_size": done.batch_size}
    return BenchRounds(found, failures)


def _share(repeats: int | None, number: int, rounds: int) -> Repeats:
    least, most = (
        max(1, len(range(number, total, rounds))) for total in (repeats or 3, repeats or 30)
    )
    return Repeats(least=least, most=most, seconds=10 / rounds)
