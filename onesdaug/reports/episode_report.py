"""An episode's result in words, and as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.classifier.episodes import EpisodeResult
from onesdaug.classifier.images import InputImage
from onesdaug.reports.html import Thumbnail, write_page
from onesdaug.reports.pages import Table


def summary(result: EpisodeResult) -> list[str]:
    """Return a few sentences on how the episode was run, and its accuracy if it has labels."""
    settings, steps = result.settings, result.about["steps"]
    views = f"{settings.views} view{'s' * (settings.views != 1)}"
    start = "No views, on" if steps is not None else "On"
    if settings.views:
        start = f"{views} an image at noise {settings.noise:g} "
        start += f"({steps} steps, seed {settings.seed}), on"
    lines = ["{} {backend} ({device}), in {precision}.".format(start, **result.about)]
    lines += result.fit.sentences()
    if settings.head in ("adapted", "pool"):
        lines.append(f"The bundle's {settings.head} head answered, so the support was not used.")
    if settings.views and settings.gate < 1:
        count = sum(p.views > 0 for _, p in result.answers)
        lines.append(
            f"At gate {settings.gate:g}, {count} of {len(result.answers)} queries got views."
        )
    if result.accuracy is not None:
        labelled = sum(query.label is not None for query, _ in result.answers)
        plain = f" with views, {result.plain_accuracy:.1f}% without" if settings.views else ""
        lines.append(f"Accuracy on {labelled} labelled queries: {result.accuracy:.1f}%{plain}.")
    return lines


def prediction_table(result: EpisodeResult) -> Table:
    """Return a row for each query, with its answers with and without views."""

    def marked(answer: str, truth: str | None) -> str:
        return answer if truth in (None, answer) else f"{answer} (wrong)"

    found = result.answers
    columns = {"image": [query.name for query, _ in found]}
    if result.accuracy is not None:
        columns["true label"] = [query.label or "" for query, _ in found]
    if result.settings.views:
        columns["without views"] = [marked(p.plain_label, query.label) for query, p in found]
    heading = "with views" if result.settings.views else "prediction"
    columns[heading] = [marked(p.label, query.label) for query, p in found]
    columns["score"] = [f"{p.confidence:.2f}" for _, p in found]
    if result.settings.views and result.settings.gate < 1:
        columns["views"] = [str(p.views) for _, p in found]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


class EpisodeReport:
    """The HTML page of an episode. It keeps only a thumbnail of each view, to stay small."""

    def __init__(self) -> None:
        self._views: dict[Path, list[Thumbnail]] = {}

    def add_views(self, image: InputImage, pictures: Sequence[np.ndarray]) -> None:
        """Keep an image's generated views for the page."""
        self._views[Path(str(image.path))] = [
            Thumbnail.of(Image.fromarray(one)) for one in pictures
        ]

    def write(self, path: Path, result: EpisodeResult, caveat: str | None) -> None:
        """Write the page, with every image beside its views and each query's answers."""
        write_page(
            path,
            "episode.html",
            result.episode.reader,
            result=result,
            summary=summary(result),
            caveat=caveat,
            views=self._views,
        )
