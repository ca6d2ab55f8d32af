"""The loop of `onesdaug watch`, as an iterator of events."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from onesdaug.api.loaded import LoadedBundle, chain_of
from onesdaug.classifier import FewShotClassifier, open_classifier
from onesdaug.errors import naming_arguments
from onesdaug.inputs.lists.regions import GivenRegions, regions_of
from onesdaug.watch.events import Event
from onesdaug.watch.watcher import Watcher


class Watch:
    """Follows a video source, and yields an `Event` whenever an enrolment's answer changes.

    Args:
        source: A video file, the URL of a stream or a snapshot, or a camera's number or device.
        *files: The enrolments. One that changes on disk is picked up.
        bundle: What `load_bundle` returned.
        hold: The seconds that a new state must last.
        threshold: When the state is "unknown", in the place of each file's threshold.
        save_doubtful: A folder in which to keep unsure and unknown frames.
        regions: Named regions, as for `Classifier`, in the place of each file's.

    Raises:
        InputError: An enrolment or an argument is invalid. Iterating raises it too, if the source
            cannot be opened at the start or is a damaged file.
    """

    @naming_arguments()
    def __init__(
        self,
        source: str | int | os.PathLike[str],
        *files: str | os.PathLike[str],
        bundle: LoadedBundle,
        hold: float = 1.0,
        threshold: float | str | None = None,
        save_doubtful: str | os.PathLike[str] | None = None,
        regions: GivenRegions | None = None,
    ) -> None:
        address = str(source) if isinstance(source, int) else os.fspath(source)
        folder = Path(save_doubtful) if save_doubtful else None
        chain, named = chain_of(bundle), regions_of(regions)

        def load(file: Path) -> FewShotClassifier:
            return open_classifier(chain, file, threshold=threshold, regions=named).check_ready()

        self._watcher = Watcher(address, [*map(Path, files)], chain, load, hold, folder)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._watcher)

    @property
    def frames(self) -> int:
        """The number of frames that have been read."""
        return self._watcher.feed.frames

    @property
    def encoded(self) -> int:
        """How many times the encoder has run."""
        return self._watcher.encoded

    def stop(self) -> None:
        """End the iteration, from any thread or from a signal's handler."""
        self._watcher.feed.stop()
