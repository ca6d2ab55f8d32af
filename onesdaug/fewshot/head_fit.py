"""What fitting decided about a head: which one, how confident, and where "unknown" begins."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from onesdaug.schema import Schema

ChosenBy = Literal["leave-one-out", "rule", "settings"]


class HeadChoice(Schema):
    """A closed-form head with its strength, as `auto` chose it or as the settings gave it."""

    head: Literal["ridge", "lda"]
    strength: float = Field(gt=0)
    """Ridge's penalty, or LDA's shrinkage."""
    name_weight: float | None = Field(ge=0, le=1)
    """The weight of the class names, or None if there are no vectors of them."""
    chosen_by: ChosenBy

    def __str__(self) -> str:
        kind = "ridge with penalty" if self.head == "ridge" else "LDA with shrinkage"
        names = "" if self.name_weight is None else f" and class names at {self.name_weight:.0%}"
        return f"{kind} {self.strength:g}{names}"


class HeadFit(Schema):
    """The values that were fitted to one set of examples. An enrolment stores them."""

    choice: HeadChoice | None = None
    scale: float | None = Field(default=None, gt=0)
    """The factor that makes the head's scores logits, or None if its confidence is not fitted."""
    measured_on: Literal["examples", "validation"] | None = None
    """The images that gave `scale` and `novelty_limit`. With None, `scale` is an estimate."""
    images: int = Field(default=0, ge=0)
    accuracy: float | None = None
    """The mean percentage of a class's images that are right, among those."""
    accept: float | None = None
    """The share of those images that `novelty_limit` accepts, if one was asked for."""
    novelty_limit: float | None = Field(default=None, ge=0, lt=1)
    """The novelty past which the answer is `unknown`, unless a threshold is given."""
    unlabelled: int = Field(default=0, ge=0)
    moved: bool = False
    """Whether the unlabelled images were like enough to the examples to be used."""
    light_views: list[str] = Field(default_factory=list)
    """The kinds of light view that the head learnt from."""
    without_photos: int = Field(default=0, ge=0)
    """The number of classes that have only a name."""

    def sentences(self) -> list[str]:
        """Say what was fitted, and from what. A head that was used as it is has nothing to say."""
        lines, choice = [], self.choice
        kind = "validation images" if self.measured_on == "validation" else "held-out examples"
        measured = f"{self.images:,} {kind}"
        if choice and choice.chosen_by == "leave-one-out":
            lines.append(f"The auto head chose {choice}, by leave-one-out on the examples.")
        elif choice and choice.chosen_by == "rule":
            lines.append(f"The auto head uses {choice}: there are too few examples to compare.")
        elif choice:
            lines.append(f"The head is {choice}.")
        if self.light_views:
            lines.append(f"It has learnt from light views: {', '.join(self.light_views)}.")
        if self.unlabelled:
            lines.append(
                f"{self.unlabelled:,} unlabelled images corrected the classes' centres."
                if self.moved
                else f"The {self.unlabelled:,} unlabelled images are too few or too unlike the "
                "examples to be used."
            )
        if self.scale and self.measured_on:
            lines.append(
                f"Confidence is fitted on {measured}, of which {self.accuracy:.1f}% are right with "
                "classes weighted alike."
            )
        elif self.scale:
            lines.append(
                "Confidence is an estimate, since no example can be held out. A second photo of "
                "each class, or validation photos, would let it be fitted."
            )
        if self.accept is not None:
            lines.append(
                f"An image is unknown past a novelty of {self.novelty_limit:.3f}, which is fitted "
                f"on {measured} to accept {self.accept:.1%} of known images."
            )
        if self.without_photos:
            lines.append(
                f"Classes with no photo: {self.without_photos:,}. Their scores come from their "
                "names alone. Nothing has measured those, so no score is high."
            )
        return lines
