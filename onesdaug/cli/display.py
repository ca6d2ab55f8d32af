"""The terminal: results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text
from typing_extensions import override

from onesdaug import progress
from onesdaug.errors import InputError, require, without_secrets
from onesdaug.reports.pages import Table, markdown
from onesdaug.text import printable

if TYPE_CHECKING:
    from onesdaug.bundle import Bundle

log = logging.getLogger(__name__)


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
    _DISPLAY.clear()
    _console().print(_lines(text))


def show_json(document: object) -> None:
    """Print one indented JSON document on standard output."""
    _DISPLAY.clear()
    print(json.dumps(document, indent=2, allow_nan=False))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table on standard output, folding cells that are too wide."""
    table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _DISPLAY.clear()
    _console().print(table, soft_wrap=False)


def show_warning(message: str | None) -> None:
    """Print a warning on standard error, if there is one."""
    if message:
        log.warning(message)


def show_error(message: str) -> None:
    """Print an error message on standard error."""
    _console(stderr=True).print(Text.assemble(("Error: ", "bold red"), _lines(message)))


class _Display(logging.Handler):
    """Prints the library's messages, and its progress as a bar on a terminal or lines in a log."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: bars.Progress | None = None
        self._activity = ""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        text = _lines(without_secrets(record.getMessage()))
        if record.name == progress.LOGGER.name:
            self._draw(text, vars(record)["done"], vars(record)["total"])
            return
        console = self._bar.console if self._bar else _console(stderr=True)
        if record.levelno >= logging.WARNING:
            console.print(f"WARNING: {text}", style="bold yellow")
        else:
            console.print(text)

    def clear(self) -> None:
        """Take the bar off the screen, until the next update."""
        if self._bar:
            self._bar.stop()
        self._bar, self._activity = None, ""

    def _draw(self, activity: str, done: int, total: int | None) -> None:
        if activity != self._activity:
            self.clear()
            self._activity, console = activity, _console(stderr=True)
            if not console.is_terminal:
                console.print(f"... {activity}")
                return
            self._bar = bars.Progress(
                bars.SpinnerColumn(),
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(),
                bars.TaskProgressColumn(),
                bars.TimeElapsedColumn(),
                console=console,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),  # Results that are piped must stay there.
                refresh_per_second=4,
            )
            self._bar.add_task(activity, total=total)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)


_DISPLAY = _Display()


@contextmanager
def showing_messages() -> Iterator[None]:
    """Show the library's messages and progress on standard error."""
    library = logging.getLogger("onesdaug")
    library.addHandler(_DISPLAY)
    library.setLevel(logging.DEBUG)
    library.propagate = False
    try:
        with warnings.catch_warnings():
            # Pillow warns of damaged metadata, which we ignore, and of sizes, which we limit.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        _DISPLAY.clear()
        library.removeHandler(_DISPLAY)
        library.setLevel(logging.NOTSET)
        progress.LOGGER.setLevel(logging.NOTSET)
        library.propagate = True


def stop_progress() -> None:
    """Show no more progress in this command, which is about to wait for requests."""
    _DISPLAY.clear()
    progress.LOGGER.setLevel(logging.INFO)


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
