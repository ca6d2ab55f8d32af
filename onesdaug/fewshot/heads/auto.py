"""The head that chooses a head and its strength, by leave-one-out on the examples."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.confidence import expected_margin, fit_scale, log_losses
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.lda import LdaHead, LdaSystem
from onesdaug.fewshot.heads.linear import FittedInClosedForm
from onesdaug.fewshot.heads.ridge import RidgeHead, RidgeSystem

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
SHRINKAGES = (0.2, 0.5, 0.8, 1.0)
LEAST_HELD_OUT = 10
"""With fewer examples to hold out than this, the default stands."""
STANDARD_ERRORS = 2.0
"""How clearly a rival must beat the default. The best of many noisy figures is often luck."""


def default_penalty(labels: np.ndarray) -> float:
    """Return ridge's penalty for this many examples a class. At one shot, it is the whole rule."""
    return 1.0 if _shots(labels) < 2 else 0.3


def _shots(labels: np.ndarray) -> float:
    return float(np.median(np.bincount(labels)))


@dataclass(frozen=True, kw_only=True)
class AutoHead(Head):
    """Tries ridge and LDA at several strengths. What it fits has the chosen one as its `head`."""

    name: ClassVar[str] = "auto"
    always_calibrated: ClassVar[bool] = True
    uses_names: ClassVar[bool] = True
    names: np.ndarray | None = None
    light_views: LightViews | None = None

    @classmethod
    @override
    def from_settings(cls, settings: Settings) -> Head:
        return cls(original_weight=settings.original_weight)

    @override
    def with_names(self, names: np.ndarray | None) -> AutoHead:
        return replace(self, names=names)

    @override
    def with_light_views(self, views: LightViews | None) -> AutoHead:
        return replace(self, light_views=views)

    @override
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedInClosedForm:
        names, views = self.names, self.light_views
        ridge = RidgeHead(original_weight=self.original_weight, names=names, light_views=views)
        system = RidgeSystem(vectors, labels, names, views)
        default = system.solve(replace(ridge, penalty=default_penalty(labels)))
        truth = default.left_out.labels
        if len(truth) < LEAST_HELD_OUT:
            return default
        tried: list[FittedInClosedForm] = [
            default,
            *(
                system.solve(replace(ridge, penalty=penalty, name_weight=weight))
                for weight in sorted({0.0, system.trust})
                for penalty in PENALTIES
            ),
        ]
        # Leaving out one of two examples halves a class's weight in ridge only, which flatters LDA.
        # LDA knows no light views, and the examples cannot show what that would cost at night.
        if _shots(labels) > 2 and not views:
            lda, scatter = LdaHead(original_weight=self.original_weight), LdaSystem(vectors, labels)
            tried += [scatter.solve(replace(lda, shrinkage=one)) for one in SHRINKAGES]
        # The log loss at the best scale is far less noisy than a count of right answers.
        scores = np.stack([one.left_out.scores for one in tried])
        scales = fit_scale(scores, truth, expected_margin(scores.shape[-1]))
        losses = log_losses(scores * scales[:, None, None], truth)
        gains = losses[0] - losses
        sure = gains.mean(1) - STANDARD_ERRORS * gains.std(1, ddof=1) / len(truth) ** 0.5
        return tried[int(sure.argmax())]
