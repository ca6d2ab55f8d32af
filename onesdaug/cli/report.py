"""An episode's result in words, and as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.cli.html import figure, write_page
from onesdaug.runtime.classify import Result
from onesdaug.runtime.decoding import load_image
from onesdaug.runtime.episodes import Episode, Example
from onesdaug.runtime.predictor import Prediction


def summary(result: Result) -> list[str]:
    settings = result.settings
    views = f"{settings.views} view{'s' * (settings.views != 1)}"
    how = (
        f"{views} an image at noise {settings.noise:g} ({result.steps} steps, seed {settings.seed})"
        if settings.views
        else "No views"
    )
    facts, precision = result.facts, result.facts.precision(views=settings.views > 0)
    lines = [f"{how}, on {facts.backend} ({facts.device}), in {precision}."]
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


class Report:
    """Keeps only a compressed thumbnail of each view, so that a large episode stays small."""

    def __init__(self) -> None:
        self._views: dict[Path, str] = {}

    def add_views(self, example: Example, pictures: Sequence[np.ndarray]) -> None:
        self._views[example.path] = "".join(
            figure(Image.fromarray(picture), f"view {number}")
            for number, picture in enumerate(pictures, 1)
        )

    def write(self, path: Path, episode: Episode, result: Result, warning: str | None) -> None:
        support = [self._card(example, "") for example in episode.support]
        queries = [self._card(q, _answers(p, q.label, result)) for q, p in result.answers]
        page = [
            f"<h1>{len(episode.classes)} classes, {len(episode.queries)} queries</h1>",
            *(f"<p>{escape(line)}</p>" for line in summary(result)),
            f'<p class="caveat">{escape(warning)}</p>' if warning else "",
            '<h2>Support</h2><div class="cards">',
            *support,
            '</div><h2>Queries</h2><div class="cards">',
            *queries,
            "</div>",
        ]
        write_page(path, "onesdaug episode", page)

    def _card(self, example: Example, answers: str) -> str:
        pictures = figure(load_image(example.path), "original") + self._views.get(example.path, "")
        return (
            f"<article><h3>{escape(example.label or 'unlabelled')}</h3>"
            f'<div class="pictures">{pictures}</div>{answers}'
            f"<p><small>{escape(example.name)}</small></p></article>"
        )


def _answers(prediction: Prediction, truth: str | None, result: Result) -> str:
    def line(title: str, answer: str, detail: str = "") -> str:
        style, mark = ("right", "✓ ") if answer == truth else ("wrong", "✗ ")
        if truth is None:
            style = mark = ""
        return f'<p>{title}: <b class="{style}">{mark}{escape(answer)}</b> {detail}</p>'

    score = f"({prediction.scores[prediction.label]:.2f})"
    if not result.settings.views:
        return line("Prediction", prediction.label, score)
    return line("Without views", prediction.plain_label) + line(
        "With views", prediction.label, score
    )
