"""The terminal: results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text
from typing_extensions import override

from onesdaug.errors import InputError, InputWarning, require
from onesdaug.progress import Progress
from onesdaug.reports.pages import Table, markdown
from onesdaug.text import printable

if TYPE_CHECKING:
    from onesdaug.bundle import Bundle


def _console(*, stderr: bool = False) -> Console:
    # Names come from users' files, so none of the text is read as markup.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 1000
    return console


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def show(text: str) -> None:
    """Print text on standard output, with its control characters escaped."""
    _console().print(_lines(text))


def show_json(document: object) -> None:
    """Print one indented JSON document on standard output."""
    print(json.dumps(document, indent=2, allow_nan=False))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table on standard output, folding cells that are too wide."""
    table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table, soft_wrap=False)


def show_warning(message: str | None) -> None:
    """Print a warning on standard error, if there is one."""
    if message:
        _console(stderr=True).print(f"WARNING: {_lines(message)}", style="bold yellow")


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Show the first `InputWarning` as our own. A folder of like images would give one for each."""
    with warnings.catch_warnings():
        usual, shown = warnings.showwarning, list[str]()

        def show_once(message: Warning | str, category: type[Warning], *rest: Any) -> None:
            if not issubclass(category, InputWarning):
                usual(message, category, *rest)
            elif not shown:
                shown.append(str(message))
                show_warning(shown[0])

        warnings.filterwarnings("always", category=InputWarning)
        # Pillow warns of damaged metadata, which we ignore, and of sizes, which we limit.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        warnings.showwarning = show_once  # type: ignore[assignment]
        yield


def show_error(message: str) -> None:
    """Print an error message on standard error."""
    _console(stderr=True).print(Text.assemble(("Error: ", "bold red"), _lines(message)))


class _Display(Progress):
    """Shows a job's progress as a bar on a terminal, or as lines in a log."""

    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        self._task: bars.TaskID | None = None
        self._activity = ""

    @override
    def update(self, activity: str, done: int = 0, total: int | None = None) -> None:
        if self._task is None or activity != self._activity:
            if self._task is not None:
                self._bar.remove_task(self._task)
            self._task = self._bar.add_task(activity, total=total)
            self._activity = activity
            if self._bar.disable:  # A log gets a line for each activity in place of a bar.
                self._bar.console.print(f"... {activity}")
        self._bar.update(self._task, completed=done)

    @override
    def note(self, message: str) -> None:
        self._bar.console.print(_lines(message))

    @override
    def warn(self, message: str) -> None:
        self._bar.console.print(f"WARNING: {_lines(message)}", style="bold yellow")


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yield a `Progress` that shows its reports on standard error."""
    console = _console(stderr=True)
    with bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Results that are piped must stay in their pipe.
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as bar:
        yield _Display(bar)


def check_output(plot: Path | None, *, as_json: bool, as_markdown: bool) -> None:
    """Refuse a bad choice of output before the work, which may be long."""
    if as_json and as_markdown:
        raise InputError("--json and --markdown both print the result. Give one of them.")
    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.is_dir():
            raise InputError(f"--plot needs a name that ends in .png, .svg or .pdf (got {plot}).")
        require("plot", "--plot")


def check_report(report: Path | None) -> None:
    """Refuse a bad name for an HTML page before the work."""
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise InputError(f"--report needs a file name that ends in .html (got {report}).")


def show_page(page: Iterable[str | Table], *, as_markdown: bool) -> None:
    """Print a report's text and tables, for the terminal or as Markdown."""
    for block in [markdown(page)] if as_markdown else page:
        if isinstance(block, str):
            show(block)
        else:
            show("")
            show_table(block.headings, block.rows)
            show("")


def show_caveat(bundle: Bundle) -> None:
    """Warn if the bundle has random weights or the pocket model's, which limit what it shows."""
    from onesdaug.bundle.caveats import caveat

    show_warning(caveat(bundle.manifest))
