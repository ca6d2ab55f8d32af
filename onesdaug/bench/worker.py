"""Running one job in a process of its own, so that no system shares memory with another."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

from pydantic import Field

from onesdaug.bench.encoder_timing import EncoderSystem, OurEncoder, measure_encoder_round
from onesdaug.bench.ours import OurChain
from onesdaug.bench.timing import OURS, SAME_LEVERS, BenchJob, Round, System, measure_round
from onesdaug.bundle import Bundle
from onesdaug.engines.host import THREADS
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.schema import Schema

log = logging.getLogger(__name__)
WRITE_MODELS, EXPORT_MODELS = "writing the weights for optimum", "optimum's export"
CONVERT_MODELS = "converting the models for openvino"
PREPARATIONS = {"optimum": (WRITE_MODELS, EXPORT_MODELS), "openvino": (CONVERT_MODELS,)}
"""For each peer, the untimed jobs that come before its first round."""


class _Reply(Schema):
    round: Round | None = None
    warnings: list[str] = Field(default_factory=list)
    error: str | None = None
    users_fault: bool = False


def run_here(job: BenchJob) -> Round | None:
    """Run a job in this process, and return its round. A preparation job returns None."""
    bundle = Bundle.open(job.bundle)
    if any(job.system in tasks for tasks in PREPARATIONS.values()):
        _prepare(bundle, job)
        return None
    if not job.levels:
        start = partial(_encoder_system(job.system), bundle, job)
        return measure_encoder_round(job, start)
    return measure_round(job, partial(_system(job.system), bundle, job))


def _prepare(bundle: Bundle, job: BenchJob) -> None:
    if job.system != CONVERT_MODELS:
        from onesdaug.bench.peers import optimum

        if job.system == WRITE_MODELS:
            optimum.write_models(bundle, job)
        else:
            optimum.export_models(job)
    elif job.levels:
        from onesdaug.bench.peers.openvino_pipeline import convert_pipeline

        convert_pipeline(bundle, job)
    else:
        from onesdaug.bench.peers.openvino import convert_encoder

        convert_encoder(bundle, job)


def _encoder_system(name: str) -> Callable[[Bundle, BenchJob], EncoderSystem]:
    if name == OURS:
        return partial(OurEncoder)
    if name == "openvino":
        from onesdaug.bench.peers.openvino import OpenVinoEncoderPeer

        return OpenVinoEncoderPeer
    from onesdaug.bench.peers.transformers import TransformersPeer

    return TransformersPeer


def _system(name: str) -> Callable[[Bundle, BenchJob], System]:
    if name == OURS:
        return partial(OurChain)
    if name == "openvino":
        from onesdaug.bench.peers.openvino_pipeline import OpenVinoPipelinePeer

        return OpenVinoPipelinePeer
    if name == "optimum":
        from onesdaug.bench.peers.optimum import OptimumPeer

        return OptimumPeer
    from onesdaug.bench.peers.diffusers import DiffusersPeer, LeversPeer

    return LeversPeer if name == SAME_LEVERS else DiffusersPeer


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
