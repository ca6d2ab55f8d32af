"""Charts of the results of `bench`, `eval` and `tune`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onesdaug.bench.latency import Latency
from onesdaug.evaluation.accuracy import Accuracy, AccuracyRow
from onesdaug.evaluation.tuning import Candidate, Tuning, frontier
from onesdaug.evaluation.variants import Layout
from onesdaug.files import clear_abandoned, staged
from onesdaug.reports import bench_page, eval_page


def draw_latency(found: Latency) -> Figure:
    """Draw a bar chart of each system's time for an image, at each noise level."""
    unit, scale = ("seconds", 1) if found.generates else ("milliseconds", 1e3)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(found.systems)
    for index, (name, system) in enumerate(found.systems.items()):
        rows = [row for row in found.rows if row.system == name]
        places = np.arange(len(rows))
        bars = axes.bar(
            places - 0.4 + (index + 0.5) * width,
            [scale * row.seconds for row in rows],
            width,
            yerr=[[0] * len(rows), [scale * max(0, row.p95 - row.seconds) for row in rows]],
            label=f"{name} (other pictures)" if system.note else f"{name}, {system.precision}",
            hatch="//" if system.note else None,
        )
        axes.bar_label(bars, fmt="%.3g", fontsize=8, padding=2)
    levels = [f"noise {row.noise:g}\n{row.steps} steps" for row in rows if found.generates]
    axes.set_xticks(range(len(levels)), levels)
    axes.set_title(bench_page.title(found), fontsize=10, parse_math=False)
    axes.set_ylabel(f"{unit} an image (median, and up to p95)")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw_accuracy(found: Accuracy, layout: Layout) -> Figure:
    """Draw the chart that suits the table's layout, beside the gain's split if there is one."""
    figure = Figure(figsize=(11 if found.split else 8, 4.5), layout="constrained")
    figure.suptitle(eval_page.title(found), fontsize=10, parse_math=False)
    panels = figure.add_gridspec(1, 3 if found.split else 2)
    axes = figure.add_subplot(panels[:2])
    if layout == "ablations" or found.unlabelled:
        counted = len({row.name for row in found.rows}) < len(found.rows)
        gains = {
            row.name + f", {row.query_views} views" * counted: (row.gain, row.gain_ci95)
            for row in found.rows[1:]
        }
        _bars(axes, gains, f"points gained on {found.rows[0].accuracy:.2f}% without views")
    elif layout == "grid":
        for count, rows in eval_page.grid_of(found).items():
            _line(axes, rows, f"support views {count}")
        axes.set_xlabel("query views")
        axes.legend(frameon=False)
    elif layout == "gate":
        plain, *rows = found.rows
        shares, accuracies = [row.augmented for row in rows], [row.accuracy for row in rows]
        axes.errorbar(shares, accuracies, [row.ci95 for row in rows], marker="o", capsize=3)
        axes.axhline(
            plain.accuracy, color="grey", linestyle="--", label="no views, for supports either"
        )
        axes.set(xlabel="percent of queries augmented", ylabel="accuracy in percent")
        axes.legend(frameon=False)
    else:
        _line(axes, found.rows)
        axes.set_xlabel(f"views ({found.rows[-1].name})")
    if found.split:
        _bars(figure.add_subplot(panels[2]), eval_page.terms(found.split), "lower is better")
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure


def draw_tuning(found: Tuning) -> Figure:
    """Plot each candidate's accuracy against its time, with the frontier and the budget."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()

    def places(candidates: list[Candidate]) -> tuple[list[float], list[float]]:
        return [one.ms for one in candidates], [one.accuracy for one in candidates]

    for name in dict.fromkeys(one.bundle for one in found.searched):
        own = [one for one in found.searched if one.bundle == name]
        axes.scatter(*places(own), s=6, alpha=0.4, label=f"searched, {name}".replace("$", r"\$"))
    axes.step(*places(frontier(found.searched)), where="post", color="black", linewidth=1)
    held_out = {
        "plain": (found.plain, "s"),
        "default": (found.default, "D"),
        "best": (found.best, "*"),
    }
    for name, (one, marker) in held_out.items():
        axes.scatter(
            *places([one]), s=90, marker=marker, zorder=3, label=f"{name}, on held-out images"
        )
    axes.axvline(found.budget_ms, color="grey", linestyle="--", label="budget")
    axes.set(xscale="log", xlabel="milliseconds a query", ylabel="accuracy in percent")
    axes.set_title(f"{found.dataset} on {found.device}", fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _line(axes: Axes, rows: list[AccuracyRow], label: str | None = None) -> None:
    views, accuracies = [row.query_views for row in rows], [row.accuracy for row in rows]
    axes.errorbar(views, accuracies, [row.ci95 for row in rows], marker="o", capsize=3, label=label)
    axes.set_xticks(views)
    axes.set_ylabel("accuracy in percent, with its 95% interval")


def _bars(axes: Axes, figures: dict[str, tuple[float, float]], label: str) -> None:
    means, intervals = zip(*figures.values(), strict=True)
    bars = axes.barh(list(figures), means, xerr=intervals)
    axes.bar_label(bars, [f"{mean:+.2f}" for mean in means], fontsize=8, padding=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    axes.invert_yaxis()
    axes.set_xlabel(label)


def save(figure: Figure, path: Path) -> None:
    """Write a figure atomically, in the format that the path's extension names."""
    clear_abandoned(path)
    with staged(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=120)
