"""Getting the server ready: its enrolment, its address and its warmed engines."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from onesdaug.bundle import Bundle
from onesdaug.bundle.caveats import caveat
from onesdaug.bundle.tuned import tuned_settings
from onesdaug.errors import InputError
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import lock_enrolment
from onesdaug.fewshot.heads import head_of
from onesdaug.files import is_writable, link_target
from onesdaug.progress import Progress
from onesdaug.server.guard import RequestRules
from onesdaug.server.listening import listening
from onesdaug.server.service import Service
from onesdaug.workflows.running import RunOptions, open_classes


@contextmanager
def start_server(
    file: Path,
    bundle_folder: Path,
    address: tuple[str, int],
    changes: Mapping[str, object],
    rules: RequestRules,
    run: RunOptions,
    tuned: bool,
    progress: Progress,
) -> Iterator[tuple[socket.socket, Service, RequestRules]]:
    """Lock the enrolment in `file`, take the address and load the bundle, for `answer` to use.

    `file` may be an adapted bundle. A read-only server takes no lock, and for any other the file
    need not exist yet. The rules that are yielded take the file's threshold and bit depth where
    `rules` has none.
    """
    file = link_target(file)  # If the link is moved later, the locked file is still the one saved.
    changeable = not (rules.read_only or file.is_dir())
    _check_file(file, changeable)
    with ExitStack() as stack:
        if changeable:
            stack.enter_context(lock_enrolment(file))
        listener, url = stack.enter_context(listening(*address))
        if file.exists():
            bundle, enrolment = open_classes(file, bundle_folder)
            settings = enrolment.settings_for(bundle, file, changes, progress)
        else:
            bundle = Bundle.open(bundle_folder)
            settings = bundle.settings(tuned_settings(bundle, progress) if tuned else {}, **changes)
            enrolment = Enrolment.empty(bundle, settings).with_defaults(
                threshold=rules.threshold, bit_depth=rules.bit_depth
            )
        if rules.threshold is None:
            rules = replace(rules, threshold=enrolment.header.threshold)
        if rules.bit_depth is None:
            rules = replace(rules, bit_depth=enrolment.header.bit_depth)
        if file.is_dir() and not head_of(bundle, settings).own_classes:
            raise InputError(f"--head {settings.head} needs examples. Give an enrolment's file.")
        if rules.read_only and len(head_of(bundle, settings).classes_for(enrolment.counts)) < 2:
            raise InputError(
                f"{file} has fewer than two classes, so a read-only server could never classify. "
                "Enrol more."
            )
        chain = stack.enter_context(run.open_chain(bundle, progress))
        enrolment.note_precision(chain, file, progress)
        service = stack.enter_context(closing(Service(chain, settings, enrolment, file)))
        if warning := caveat(bundle.manifest):
            progress.warn(warning)
        if not file.exists():
            progress.warn(
                f"{file} DOES NOT EXIST, so the server starts with no classes. {_near(file)}"
                "Until you POST examples of two classes, it cannot classify and /ready fails."
            )
        progress.note(
            f"Serving {len(service.counts(enrolment))} classes{', read-only,' * rules.read_only} "
            f"on {chain.run_info.backend}, in "
            f"{chain.run_info.precision(views=settings.views > 0)}, at {url} "
            f"(the routes are at {url}/docs)."
        )
        yield listener, service, rules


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
