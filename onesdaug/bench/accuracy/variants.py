"""The rows of the paper's accuracy tables. The first row of each is the one without views."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from onesdaug.recipe import Settings

Origin = Literal["generator", "classical", "oracle"]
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
    name: str
    origin: Origin
    """Where its views come from."""
    settings: Settings
    support_views: int
    query_views: int

    @property
    def views(self) -> int:
        return max(self.support_views, self.query_views)


def plain(settings: Settings) -> Variant:
    return Variant("plain", "generator", settings, 0, 0)


def by_views(
    settings: Settings, counts: Iterable[int], origin: Origin, *, grid: bool = False
) -> list[Variant]:
    """Tables 1 to 3, or with `grid` Table 6."""
    ordered = sorted({0, *counts})
    pairs = [(s, q) for s in ordered for q in ordered if (s or q) and (grid or s == q)]
    return [plain(settings), *(Variant(origin, origin, settings, s, q) for s, q in pairs)]


def by_gate(settings: Settings, views: int, origin: Origin) -> list[Variant]:
    gates = (0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.3, 1)
    gated = [Variant(f"gate {g:g}", origin, settings.replace(gate=g), views, views) for g in gates]
    return [plain(settings), *gated]


def ablations(settings: Settings, views: int, *, generates: bool) -> list[Variant]:
    """Table 4, or those of its rows that need no generator."""
    generated = [
        Variant(name, "generator", settings.replace(**changes), views, views)
        for name, changes in _ABLATIONS.items()
        if generates
    ]
    others: tuple[Origin, ...] = ("classical", "oracle")
    return [plain(settings), *generated, *(Variant(o, o, settings, views, views) for o in others)]
