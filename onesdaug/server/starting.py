"""Getting the server ready: its enrolment, its address and its warmed engines."""

from __future__ import annotations

import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from difflib import get_close_matches
from pathlib import Path

from onesdaug.bundle.caveats import caveat
from onesdaug.classifier import open_classifier
from onesdaug.classifier.enrolment_lock import lock_enrolment
from onesdaug.errors import InputError
from onesdaug.files import is_writable, link_target
from onesdaug.inputs.images.region import Regions
from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import SharedChain
from onesdaug.server.listening import listening
from onesdaug.server.service import Service

log = logging.getLogger(__name__)


@contextmanager
def start_server(
    file: Path,
    chain: SharedChain,
    address: tuple[str, int],
    changes: Mapping[str, object],
    threshold: str | None,
    reader: Reader,
    *,
    read_only: bool,
    tuned: bool,
    regions: Regions | None,
) -> Iterator[tuple[socket.socket, Service]]:
    """Lock the enrolment in `file`, take the address and load the bundle, for `answer` to use.

    `file` may be an adapted bundle. A read-only server takes no lock, and for any other the file
    need not exist yet.
    """
    file = link_target(file)  # If the link is moved later, the locked file is still the one saved.
    changeable = not (read_only or file.is_dir())
    _check_file(file, changeable)
    with ExitStack() as stack:
        locked = stack.enter_context(lock_enrolment(file)) if changeable else None
        listener, url = stack.enter_context(listening(*address))
        source = file if file.exists() else None
        classifier = open_classifier(
            chain, source, changes, threshold=threshold, reader=reader, tuned=tuned, regions=regions
        )
        if file.is_dir() and not classifier.head.own_classes:
            head = classifier.settings.head
            raise InputError(f"--head {head} needs examples. Give an enrolment's file.")
        if read_only and not classifier.is_ready:
            raise InputError(
                f"{file} has no examples, so a read-only server could never classify. Enrol some."
            )
        service = stack.enter_context(closing(Service(classifier, locked)))
        if warning := caveat(chain.bundle.manifest):
            log.warning(warning)
        if not file.exists():
            log.warning(
                f"{file} DOES NOT EXIST, so the server starts with no classes. {_near(file)}"
                "Until you POST examples, it cannot classify and /ready fails."
            )
        log.info(
            f"Serving {len(classifier.classes)} classes{', read-only,' * read_only} on "
            f"{service.about['backend']}, in {service.about['precision']}, at {url} (the routes "
            f"are at {url}/docs)."
        )
        yield listener, service


def _check_file(file: Path, changeable: bool) -> None:
    if changeable and not is_writable(file.parent):
        raise InputError(
            f"The folder of {file} is read-only, so the server could not lock the file or save a "
            "change. Add --read-only."
        )
    if not (changeable or file.exists()):
        raise InputError(
            f"{file} does not exist. {_near(file)}A read-only server needs a file that "
            "`onesdaug enroll` wrote."
        )


def _near(file: Path) -> str:
    """Return a question that names a file beside this one with a similar name, if there is one."""
    names = [one.name for one in file.parent.glob("[!.]*")]
    close = get_close_matches(file.name, names, 1, 0.8)
    return f"Did you mean {file.with_name(close[0])}? " if close else ""
