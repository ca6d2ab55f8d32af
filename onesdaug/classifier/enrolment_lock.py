"""The one way to change an enrolment file: under its lock, and losing no example by accident."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.errors import InputError
from onesdaug.files import link_target, locked, scratch_pattern, stamp_of

Named = Callable[[EnrolledExample], bool]
"""Says whether the user asked for an example to be removed or replaced."""


class LockedEnrolment:
    """An enrolment file, which need not exist yet, that this process alone may write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._examples: list[EnrolledExample] = []
        self._stamp: tuple[int, ...] = ()
        """The state of the file when it held those examples."""

    def load(self) -> Enrolment:
        """Read the file."""
        return self._remember(Enrolment.load(self.path))

    def save(self, enrolment: Enrolment, removing: Named | None = None) -> None:
        """Replace the file, unless that would drop an example that `removing` does not name."""
        if stamp_of(self.path) != self._stamp:
            self._examples = []
            with suppress(InputError):  # A missing or damaged file has no examples to lose.
                self.load()
        gone = (one for one in self._examples if one.id not in enrolment.rows)
        if lost := [one for one in gone if not (removing and removing(one))]:
            raise InputError(
                f"{self.path} was not changed, because it would lose {len(lost):,} of its "
                f"examples, such as {lost[0].label}/{lost[0].name}. Another program has added "
                "them since the file was read. Open it again, and repeat the change."
            )
        enrolment.save(self.path)
        self._remember(enrolment)

    def _remember(self, enrolment: Enrolment) -> Enrolment:
        self._examples, self._stamp = enrolment.header.examples, stamp_of(self.path)
        return enrolment


@contextmanager
def lock_enrolment(path: Path) -> Iterator[LockedEnrolment]:
    """Lock an enrolment file against other writers. Take the lock before reading the file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file's name, such as classes.zip.")
    file = link_target(path)  # Every link to one file must take the same lock.
    with locked(
        file.with_name(f".{file.name}.lock"),
        f"Another onesdaug is changing or serving {path}. Stop it, or enrol through the server.",
        abandoned=scratch_pattern(file),
    ):
        yield LockedEnrolment(path)
