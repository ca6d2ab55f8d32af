"""The terminal: results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onesdaug.progress import Progress
from onesdaug.text import printable


def _console(*, stderr: bool = False) -> Console:
    # Names come from users' files, so none of the text is read as markup.
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 1000
    return console


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def show(text: str) -> None:
    _console().print(_lines(text))


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table, soft_wrap=False)


def show_warning(message: str) -> None:
    _console(stderr=True).print(f"WARNING: {_lines(message)}", style="bold yellow")


def show_error(message: str) -> None:
    _console(stderr=True).print(Text.assemble(("Error: ", "bold red"), _lines(message)))


class _Display(Progress):
    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        self._task: bars.TaskID | None = None
        self._activity = ""

    def update(self, activity: str, done: int = 0, total: int | None = None) -> None:
        if self._task is None or activity != self._activity:
            if self._task is not None:
                self._bar.remove_task(self._task)
            self._task = self._bar.add_task(activity, total=total)
            self._activity = activity
            if self._bar.disable:  # A log gets a line for each activity in place of a bar.
                self._bar.console.print(f"... {activity}")
        self._bar.update(self._task, completed=done)

    def note(self, message: str) -> None:
        self._bar.console.print(_lines(message))

    def warn(self, message: str) -> None:
        self._bar.console.print(f"WARNING: {_lines(message)}", style="bold yellow")


@contextmanager
def progress_display() -> Iterator[Progress]:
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


def quieten_model_libraries() -> None:
    """Keep their download bars and errors. What they warn of, export checks for itself."""
    import diffusers
    import huggingface_hub.utils
    import transformers

    downloads_shown = not huggingface_hub.utils.are_progress_bars_disabled()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    if downloads_shown:
        huggingface_hub.utils.enable_progress_bars()
