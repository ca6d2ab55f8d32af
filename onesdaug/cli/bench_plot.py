"""The bench's times as a bar chart."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from onesdaug.bench.latency import Latency
from onesdaug.cli.bench_page import title
from onesdaug.files import staged


def draw(found: Latency) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(found.systems)
    for index, (name, system) in enumerate(found.systems.items()):
        rows = [row for row in found.rows if row.system == name]
        places = np.arange(len(rows))
        bars = axes.bar(
            places - 0.4 + (index + 0.5) * width,
            [row.seconds for row in rows],
            width,
            yerr=[[0] * len(rows), [max(0, row.p95 - row.seconds) for row in rows]],
            label=f"{name} (other pictures)" if system.note else name,
            hatch="//" if system.note else None,
        )
        axes.bar_label(bars, [f"{row.seconds:.3g}" for row in rows], fontsize=8, padding=2)
        axes.set_xticks(places, [f"noise {row.noise:g}\n{row.steps} steps" for row in rows])
    axes.set_title(title(found), fontsize=10, parse_math=False)
    axes.set_ylabel("seconds an image (median, and up to p95)")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def write_plot(found: Latency, path: Path) -> None:
    with staged(path) as scratch:
        draw(found).savefig(scratch, format=path.suffix[1:].lower(), dpi=120)
