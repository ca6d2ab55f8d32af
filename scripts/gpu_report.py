#!/usr/bin/env python3
"""Run the GPU tests and the full bench with random weights, offline, and write one report.

It uses whichever targets this Python has, and installs nothing. The first stage tries each of them
on the pocket model. A stage is stopped before eight minutes. Running the script again goes on with
the stages that have not passed.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from onesdaug.bench.latency import Latency
from onesdaug.bench.timing import OURS
from onesdaug.bundle.manifest import EIGHT_BITS
from onesdaug.engines.cards import ADA, capability_of
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.files import write_atomically
from onesdaug.inputs.samples import write_episode
from onesdaug.reports import bench_page
from onesdaug.reports.pages import markdown
from scripts.smoke import installed_targets

LIMIT_SECONDS = 470
GOALS = {"diffusers-sliced": 2.5, "diffusers": 1.5, "diffusers-compiled": 1.0}
MEMORY_GOAL_MIB = 6e9 / 2**20
ONESDAUG = ("-m", "onesdaug")
PASSED, STOPPED = "passed", "stopped at the time limit"


@dataclass(frozen=True)
class Stage:
    """One command of the report, which runs in its own process under the time limit."""

    name: str
    command: Sequence[object]
    """The arguments to the Python interpreter."""
    needs: str | None = None
    """The name of a stage that must have passed first."""
    tries: int = 1
    """The most attempts. It is above 1 where a stopped command keeps what it finished."""
    copies: tuple[Path, Path] | None = None
    """A bundle to start from, and where to copy it."""


def smoke_stages(out: Path, pocket: Path | None, *, rehearse: bool) -> list[Stage]:
    """Return the stages that try each backend on the pocket model.

    Given an exported `pocket` bundle, they need only the packages that run one.
    """
    smoke = [ROOT / "scripts" / "smoke.py", pocket or out / "pocket", *["--rehearse"] * rehearse]
    if pocket:
        return [Stage("smoke", smoke)]
    export = [*ONESDAUG, "export", "--target", "cuda", "--recipe", "pocket", "--bundle"]
    return [
        Stage("export-pocket", [*export, out / "pocket"]),
        Stage("smoke", smoke, "export-pocket"),
    ]


def plan(
    out: Path,
    targets: list[str],
    *,
    rehearse: bool,
    optimum: Path | None,
    eight_bits: Sequence[str] = EIGHT_BITS,
) -> list[Stage]:
    """Return the export, test and bench stages, in the order in which they run.

    The fastest target comes first, and within it the peers, in case time runs short.
    """
    bundle, plain = out / "bundle", out / "bundle-plain"
    model = ["--recipe", "pocket"] if rehearse else ["--random-weights"]
    export = [*ONESDAUG, "export", "--target", "torch", *model]
    build = [*ONESDAUG, "build", "--bundle"]
    stages = [Stage("export", [*export, "--bundle", bundle], tries=4)]

    def bench(name: str, target: str, needs: str, *options: object, of: Path = bundle) -> None:
        backend = "cpu" if rehearse and target != "torch" else target
        command = [*ONESDAUG, "bench", "--json", "--bundle", of, "--backend", backend]
        command += ["--repeats", 2 if rehearse else 10]
        # Compiled kernels are cached, so a second try starts where the first was stopped.
        stages.append(Stage(f"bench-{name}", [*command, *options], needs, 1 + ("compiled" in name)))

    for target in targets:
        needs = "build" if target == "trt" else "export"
        tests = ["-m", "pytest", "-q", "tests/engines/test_gpu.py", "-k", f"on_{target}"]
        stages.append(Stage(f"tests-{target}", tests))
        if target == "trt":
            stages.append(Stage("build", [*build, bundle], "export", tries=3))
        against = ["--rounds", 2, "--batch-size", 1, "--against"]
        bench(f"{target}-diffusers", target, needs, *against, "diffusers-sliced", "diffusers")
        bench(f"{target}-diffusers-compiled", target, needs, *against, "diffusers-compiled")
        bench(target, target, needs)
        if target == "torch":
            bench("torch-compiled", target, needs, "--compile", "--batch-size", 1)
        if optimum and target == targets[0]:
            python = ["--optimum-python", optimum]
            bench(f"{target}-optimum", target, needs, *python, *against, "optimum")

    def export_for_trt(name: str, precision: str, start: Path, *options: object) -> Path:
        """Add a stage that exports for TensorRT at `precision`, and return its bundle's folder.

        The images in `samples` serve only the rehearsal, whose weights are trained.
        """
        command: list[object] = [*ONESDAUG, "export", "--target", "trt", *model, *options]
        command += ["--precision", precision, "--bundle", out / name]
        command += ["--samples", out / "samples"] * rehearse
        needs = "export" if start == bundle else "export-encoder"
        stages.append(Stage(f"export-{name}", command, needs, 6, (start, out / name)))
        return out / name

    encoder = out / "encoder"
    command = [*export, "--generator", "none", "--bundle", encoder]
    stages.append(Stage("export-encoder", command))
    if targets[0] == "trt":
        stages.append(Stage("build-encoder", [*build, encoder], "export-encoder"))
    bench(
        f"{targets[0]}-encoder",
        targets[0],
        stages[-1].name,
        "--against",
        "transformers",
        of=encoder,
    )
    for precision in eight_bits if "trt" in targets else ():
        for name, start, options in (
            (f"encoder-{precision}", encoder, ("--generator", "none")),
            (precision, bundle, ()),
        ):
            made = export_for_trt(name, precision, start, *options)
            if not (rehearse and precision == "fp8"):  # No CPU backend runs it.
                bench(f"trt-{name}", "trt", stages[-1].name, of=made)

    for recipe in () if rehearse else ("fast", "turbo"):
        command = [*export, "--recipe", recipe, "--bundle", out / recipe]
        stages.append(Stage(f"export-{recipe}", command, tries=4))
        if targets[0] == "trt":
            stages.append(
                Stage(f"build-{recipe}", [*build, out / recipe], stages[-1].name, tries=3)
            )
        peers = ["--rounds", 1, "--batch-size", 1, "--against", "diffusers", "diffusers-levers"]
        bench(f"{targets[0]}-{recipe}", targets[0], stages[-1].name, *peers, of=out / recipe)

    command = [*export, "--upsampling", "plain", "--bundle", plain]
    stages.append(Stage("export-plain", command, "export", tries=3, copies=(bundle, plain)))
    if targets[0] == "trt":
        stages.append(Stage("build-plain", [*build, plain], "export-plain", tries=3))
    bench(f"{targets[0]}-plain", targets[0], stages[-1].name, "--batch-size", 1, of=plain)
    return stages


def run(stage: Stage, out: Path, limit: float) -> dict[str, Any]:
    """Run a stage for at most `limit` seconds, and return its state, time, output and log."""
    if stage.copies and not stage.copies[1].exists():
        shutil.copytree(*stage.copies, ignore=shutil.ignore_patterns(".*", "cache"))
    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as scratch:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
        environment["TMPDIR"] = scratch
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(out / "compiled"))
        paths = [str(ROOT), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        process = subprocess.Popen(
            [sys.executable, *map(str, stage.command)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        try:
            output, log = process.communicate(timeout=limit)
            state = f"failed with status {process.returncode}" if process.returncode else PASSED
        except subprocess.TimeoutExpired:
            parent = psutil.Process(process.pid)
            for member in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            (output, log), state = process.communicate(), STOPPED
    seconds = time.monotonic() - started
    return {"state": state, "seconds": seconds, "output": output, "log": log}


def goals(found: Latency) -> list[str]:
    """Return a Markdown line for each speed and memory goal, saying whether it was met."""
    lines = []
    for peer, goal in GOALS.items():
        if ratios := [row.ratio for row in found.rows if row.system == peer]:
            verdict = "met" if min(ratios) >= goal else "MISSED"
            lines.append(f"- {goal:g} times {peer} at every level: {verdict} ({min(ratios):.2f})")
    peak = max(row.peak_mib for row in found.rows if row.system == OURS)
    verdict = "met" if peak < MEMORY_GOAL_MIB else "MISSED"
    return [*lines, f"- Under 6 GB at batch 1: {verdict} ({peak:.0f} MiB)"]


def report(device: str, stages: list[Stage], results: dict[str, Any], *, rehearse: bool) -> str:
    """Return the Markdown report: a table of the stages, then each one's results or log."""
    lines = ["# onesdaug on a GPU", "", device, "", "| Stage | Result | Seconds |", "|---|---|---|"]
    sections = []
    for stage in stages:
        result = results.get(stage.name)
        if result is None:
            lines.append(f"| {stage.name} | not run | |")
            continue
        lines.append(f"| {stage.name} | {result['state']} | {result['seconds']:.0f} |")
        sections += ["", f"## {stage.name}", ""]
        measured = stage.name.startswith("bench") and result["output"].rstrip().endswith("}")
        if measured:
            found = Latency.model_validate_json(result["output"])
            sections += [markdown(bench_page.page(found)), ""]
            sections += goals(found) if found.generates and not rehearse else []
        said = (result["log"] + ("" if measured else result["output"])).splitlines()
        said = [line for line in said if not line.startswith("... ")] or said
        if not measured or result["state"] != PASSED or "WARNING" in result["log"]:
            sections += ["```", *said[-40:], "```"]
    return "\n".join([*lines, *sections]) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the named stages, or all that have not passed, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="run these, even if they have passed")
    add("--out", type=Path, default=Path("gpu-report"), help="the folder: 50 GB at full size")
    add("--list", action="store_true", help="name the stages, and run none")
    add("--rehearse", action="store_true", help="use the pocket model, and need no GPU")
    add(
        "--pocket", type=Path, help="a pocket bundle, exported for trt or cuda, for the first stage"
    )
    add("--optimum-python", type=Path, help="the Python of Optimum's environment")
    add("--limit", type=float, default=LIMIT_SECONDS, help="the seconds that a stage may take")
    options = parser.parse_args(arguments)
    out, targets, rehearse = options.out.resolve(), installed_targets(), options.rehearse
    can_export = all(map(find_spec, ("torch", "diffusers")))
    if not (can_export or options.pocket):
        parser.error('exporting needs torch. Run pip install ".[dev]", or give --pocket')
    try:
        gpu = None if rehearse or options.list else describe_gpu()
    except NoGpuError as error:
        parser.error(f"no GPU can be used: {error}. To try the script without one, add --rehearse")
    device = gpu or "A rehearsal with the pocket model."
    stages = smoke_stages(out, options.pocket and options.pocket.resolve(), rehearse=rehearse)
    if can_export:
        optimum = options.optimum_python and options.optimum_python.absolute()
        eight_bits = ("int8",) if gpu and capability_of(gpu) < ADA else EIGHT_BITS
        stages += plan(out, targets, rehearse=rehearse, optimum=optimum, eight_bits=eight_bits)
    names = [stage.name for stage in stages]
    if unknown := set(options.stages) - set(names):
        parser.error(f"there is no stage {min(unknown)}. The stages are: {' '.join(names)}")
    if options.list:
        print(*names, sep="\n")
        return 0

    saved = out / "results.json"
    state = {"version": 1, "device": device, "stages": {}}
    state = json.loads(saved.read_bytes()) if saved.exists() else state
    if (state["version"], state["device"]) != (1, device):
        parser.error(f"{saved} is of another run ({state['device']}). Give another --out")
    results: Any = state["stages"]
    out.mkdir(parents=True, exist_ok=True)
    if rehearse:
        write_episode(out / "samples", seed=0)

    def passed(name: str) -> bool:
        return bool(results.get(name, {}).get("state") == PASSED)

    chosen = options.stages or [name for name in names if not passed(name)]
    for stage in (stage for stage in stages if stage.name in chosen):
        if stage.needs and not passed(stage.needs):
            print(f"{stage.name}: not run, since {stage.needs} has not passed", flush=True)
            continue
        # A stage that is named runs once, so that the call keeps to the limit.
        for _ in range(1 if options.stages else stage.tries):
            result = results[stage.name] = run(stage, out, options.limit)
            print(f"{stage.name}: {result['state']}, {result['seconds']:.0f} s", flush=True)
            if stage.name == "smoke":
                print(result["output"], end="", flush=True)
            write_atomically(saved, json.dumps(state, indent=2))
            write_atomically(out / "report.md", report(device, stages, results, rehearse=rehearse))
            if result["state"] != STOPPED:
                break
    print(f"Report: {out / 'report.md'}")
    return int(not all(map(passed, chosen)))


if __name__ == "__main__":
    sys.exit(main())
