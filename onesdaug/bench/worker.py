"""Running one job in a process of its own, so that no system shares memory with another."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from pkgutil import resolve_name

from pydantic import Field

from onesdaug.bench.timing import OURS, SAME_SPEED_UPS, BenchJob, Round, measure_round
from onesdaug.bundle import Bundle
from onesdaug.engines.host import THREADS
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
# Each table names a class or a function by its module, which is imported only in its own process.
GENERATORS = {
    OURS: "ours:OurGenerator",
    "diffusers-sliced": "peers.diffusers:DiffusersPeer",
    "diffusers": "peers.diffusers:DiffusersPeer",
    "diffusers-compiled": "peers.diffusers:DiffusersPeer",
    SAME_SPEED_UPS: "peers.diffusers:SpedUpPeer",
    "optimum": "peers.optimum:OptimumPeer",
    "openvino": "peers.openvino_pipeline:OpenVinoPipelinePeer",
}
ENCODERS = {
    OURS: "ours:OurEncoder",
    "transformers": "peers.transformers:TransformersPeer",
    "openvino": "peers.openvino:OpenVinoEncoderPeer",
}
OPTIMUM_EXPORT = "optimum's export"
_PREPARATIONS = {
    "writing the weights for optimum": ("optimum", "peers.optimum:write_models"),
    OPTIMUM_EXPORT: ("optimum", "peers.optimum:export_models"),
    "converting the models for openvino": ("openvino", "peers.openvino:convert_models"),
}
"""The untimed jobs that come before a peer's first round, with that peer and their function."""


class _Reply(Schema):
    round: Round | None = None
    warnings: list[str] = Field(default_factory=list)
    error: str | None = None
    users_fault: bool = False


def preparations(peer: str) -> list[str]:
    """Return the names of the untimed jobs that must come before a peer's first round."""
    return [name for name, (needed_by, _) in _PREPARATIONS.items() if needed_by == peer]


def run_here(job: BenchJob) -> Round | None:
    """Run a job in this process, and return its round. A preparation job returns None."""
    bundle = Bundle.open(job.bundle)
    if job.system in _PREPARATIONS:
        resolve_name(f"{__package__}.{_PREPARATIONS[job.system][1]}")(bundle, job)
        return None
    system = (GENERATORS if job.generates else ENCODERS)[job.system]
    return measure_round(job, partial(resolve_name(f"{__package__}.{system}"), bundle, job))


def run_apart(job: BenchJob, python: Path | None = None) -> Round | None:
    """Run a job in a child process, under `python` if given, and relay its warnings and errors."""
    answer = job.scratch / "reply.json"
    answer.unlink(missing_ok=True)
    worker = subprocess.run(
        [python or sys.executable, "-m", __name__, answer],
        input=job.model_dump_json(),
        env=os.environ
        | {"PYTHONIOENCODING": "utf-8"}
        | ({THREADS: str(job.threads)} if job.threads else {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if not answer.exists():
        ending = (
            f"was killed by signal {-worker.returncode}, as happens when memory runs out"
            if worker.returncode < 0
            else f"failed with status {worker.returncode}"
        )
        said = "\n".join(worker.stdout.strip().splitlines()[-8:])
        raise OnesdaugError(f"The process for {job.system} {ending}. Its log ends:\n{said}")
    reply = _Reply.model_validate_json(answer.read_bytes())
    for warning in reply.warnings if job.first_round else ():
        log.warning(warning)
    if reply.error:
        raise (InputError if reply.users_fault else OnesdaugError)(reply.error)
    return reply.round


def _main(answer: Path) -> None:
    job, heard = BenchJob.model_validate_json(sys.stdin.read()), BufferingHandler(sys.maxsize)
    logging.getLogger("onesdaug").addHandler(heard)
    try:
        reply = _Reply(round=run_here(job))
    except OnesdaugError as error:
        reply = _Reply(error=str(error), users_fault=isinstance(error, InputError))
    warnings = list(dict.fromkeys(record.getMessage() for record in heard.buffer))
    answer.write_text(reply.model_copy(update={"warnings": warnings}).model_dump_json(), "utf-8")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
