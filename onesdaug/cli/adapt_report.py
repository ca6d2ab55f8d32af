"""What an adaptation learned from, as one self-contained HTML page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path

from onesdaug.cli.html import figure, write_page
from onesdaug.runtime.decoding import load_image
from onesdaug.runtime.episodes import Episode

_SUPPORTS = 5


def write_report(
    path: Path,
    episode: Episode,
    highest: Sequence[Sequence[tuple[Path, float]]] | None,
    lines: Sequence[str],
) -> None:
    examples = defaultdict(list)
    for example in episode.support:
        examples[example.label].append(example.path)
    body = ["<h1>Adaptation</h1>", *(f"<p>{escape(line)}</p>" for line in lines)]
    if highest:
        body.append(
            "<p>Below each class's examples are the pool images that score highest for it, with "
            "the teacher's probability.</p>"
        )
    for number, name in enumerate(episode.classes):
        own = [figure(load_image(file), "example") for file in examples[name][:_SUPPORTS]]
        pool = highest[number] if highest else ()
        found = [figure(load_image(file), f"{score:.2f}", str(file)) for file, score in pool]
        body.append(f"<h2>{escape(name)}</h2>")
        body += [f'<div class="pictures">{"".join(row)}</div>' for row in (own, found) if row]
    write_page(path, "onesdaug adaptation", body)
