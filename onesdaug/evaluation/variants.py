"""The rows of the paper's accuracy tables. The first row of each is the one without views."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.inputs.images.light import KINDS

Origin = Literal["generator", "light", "classical", "oracle"]
Layout = Literal["views", "grid", "ablations", "gate"]
_ABLATIONS: dict[str, dict[str, object]] = {
    "full method": {},
    "original's weight 0.3": {"original_weight": 0.3},
    "no image conditioning": {"adapter_scale": 0.0},
    "noise 0.2": {"noise": 0.2},
    "noise 1": {"noise": 1.0},
    "no shape tweak": {"shape_tweak": False},
}


@dataclass(frozen=True)
class Variant:
    """One row of an accuracy table: its settings, and how many views each side gets."""

    name: str
    origin: Origin
    """Where its views come from."""
    settings: Settings
    support_views: int
    query_views: int
    unlabelled: bool = False
    """Whether the unlabelled images correct its supports."""

    @property
    def views(self) -> int:
        """The most views that any image needs, as a support or as a query."""
        return max(self.support_views, self.query_views)


def plain(settings: Settings) -> Variant:
    """Return the baseline row, which has no views."""
    return Variant("plain", "generator", settings, 0, 0)


def by_views(
    settings: Settings, counts: Iterable[int], origin: Origin, *, grid: bool = False
) -> list[Variant]:
    """Return a row for each number of views, as in the paper's Tables 1 to 3.

    With `grid`, there is one for each pair of support and query counts, as in its Table 6.
    """
    ordered = sorted({0, *counts})
    pairs = [(s, q) for s in ordered for q in ordered if (s or q) and (grid or s == q)]
    return [plain(settings), *(Variant(origin, origin, settings, s, q) for s, q in pairs)]


def by_gate(settings: Settings, views: int, origin: Origin) -> list[Variant]:
    """Return a row for each of a range of gates, from no query augmented to all."""
    gates = (0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.3, 1)
    gated = [Variant(f"gate {g:g}", origin, settings.replace(gate=g), views, views) for g in gates]
    return [plain(settings), *gated]


def ablations(settings: Settings, views: int, *, generates: bool) -> list[Variant]:
    """Return the rows of the paper's Table 4, or only those that need no generator."""
    generated = [
        Variant(name, "generator", settings.replace(**changes), views, views)
        for name, changes in _ABLATIONS.items()
        if generates
    ]
    others: tuple[Origin, ...] = ("classical", "oracle")
    return [plain(settings), *generated, *(Variant(o, o, settings, views, views) for o in others)]


@dataclass(frozen=True)
class TableRequest:
    """Which table `onesdaug eval` was asked for. The fields are its options."""

    views: Sequence[int] = ()
    grid: bool = False
    ablations: bool = False
    gate_curve: bool = False
    split_gain: bool = False
    views_from: Origin = "generator"
    unlabelled: bool = False

    def layout(self) -> Layout:
        """Return the kind of table. Options that do not go together are refused."""
        asked: dict[Layout, bool] = {
            "grid": self.grid,
            "ablations": self.ablations,
            "gate": self.gate_curve,
        }
        layouts = [name for name, wanted in asked.items() if wanted]
        one_count = len(set(self.views or [1]) - {0}) == 1
        if len(layouts) > 1 or ((self.ablations or self.gate_curve) and not one_count):
            raise InputError(
                "Give only one of --grid, --ablations and --gate-curve. The last two take one "
                "number of views above 0. Separate runs share the cache."
            )
        if self.ablations and self.views_from != "generator":
            raise InputError("--ablations has rows for the other views. Leave out --views-from.")
        if self.unlabelled and layouts:
            raise InputError("--unlabelled adds rows to the plain table only. Run it on its own.")
        if self.views_from == "light" and self != TableRequest(views_from="light"):
            raise InputError("--views-from light has one table of its own. Run it on its own.")
        return layouts[0] if layouts else "views"

    def variants(self, settings: Settings, *, generates: bool) -> list[Variant]:
        """Return the table's rows, for a bundle that has a generator or has none."""
        layout = self.layout()
        if self.views_from == "light":
            if not settings.replace(light_views=True, views=0).has_light_views:
                raise InputError("Only auto and ridge learn from light views. Give --head auto.")
            return [plain(settings), Variant("light", "light", settings, len(KINDS), 0)]
        if layout == "ablations":
            return ablations(settings, max(self.views, default=1), generates=generates)
        if layout == "gate":
            return by_gate(settings, max(self.views, default=settings.views or 1), self.views_from)
        usual = max(settings.views, int(self.split_gain or self.views_from != "generator"))
        counts = self.views or ([1, 2, 3] if self.grid else [usual])
        rows = by_views(settings, counts, self.views_from, grid=self.grid)
        pooled = [replace(row, name=f"{row.name} + unlabelled", unlabelled=True) for row in rows]
        return rows + pooled * self.unlabelled
