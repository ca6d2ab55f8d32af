"""`onesdaug doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onesdaug.cli import options
from onesdaug.cli.display import show, show_json, show_table


def doctor(
    bundle: Annotated[
        Path | None,
        Option(envvar="ONESDAUG_BUNDLE", metavar="DIR", help="Default: the usual, if it exists."),
    ] = None,
    backend: options.Backend = None,
    trial: Annotated[
        bool, Option(help="Run one image through the bundle, and try each extra.")
    ] = True,
    as_json: options.AsJson = False,
) -> None:
    """Report what this machine has, whether a bundle runs on it, and what to do if not."""
    from onesdaug.extras import examine_extras
    from onesdaug.runtime.diagnosis import Finding, examine_bundle, examine_machine

    folder = bundle or (options.DEFAULT_BUNDLE if options.DEFAULT_BUNDLE.exists() else None)
    findings = list(examine_machine())
    if folder:
        findings += examine_bundle(folder, backend, trial=trial)
    else:
        findings.append(Finding("bundle", "absent", "Name one with --bundle, or export one."))
    if trial:  # Last, so that their libraries do not count in the bundle's memory.
        findings += examine_extras()
    problems = [finding.name for finding in findings if finding.status == "problem"]
    if as_json:
        show_json({"ok": not problems, "findings": [vars(finding) for finding in findings]})
    else:
        show_table(["", "status", "detail"], [list(vars(one).values()) for one in findings])
        if problems:
            show(f"\nTo fix: {', '.join(problems)}. The table says how.")
        elif folder:
            show(f"\nThe bundle {'runs' if trial else 'should run'} on this machine.")
    if problems:
        raise Exit(1)
