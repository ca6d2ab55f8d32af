"""Telling the user how many examples really count, and what is most likely to help."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onesdaug.classifier.enrolment import Enrolment

_ENOUGH = 5
"""The distinct examples of a class past which each further one adds little."""
_GOOD_ACCURACY, _TRUSTED_NAMES = 90, 0.5


def advice(
    enrolment: Enrolment, distinct: Mapping[str, int], accuracy: float | None, trust: float | None
) -> Iterator[str]:
    """Yield sentences on what to do next, the most useful first.

    `accuracy` is that of the held-out examples, and `trust` the weight that the names earned.
    """
    counts, weak = enrolment.counts, accuracy is None or accuracy < _GOOD_ACCURACY
    undescribed = counts.keys() - enrolment.header.descriptions.keys()
    if weak and undescribed and trust is not None and trust < _TRUSTED_NAMES:
        yield (
            "The class names tell the encoder little. Say what each class looks like, with "
            '--describe "CLASS=a few plain words". That costs no photos, and often helps.'
        )
    if copied := [name for name, count in distinct.items() if count < min(counts[name], _ENOUGH)]:
        yield (
            f"Near copies count as one example, and there are some in {_listed(copied)}. "
            "Photograph other objects, or the same from other sides, in other light or at other "
            "times."
        )
    lone = [name for name, count in distinct.items() if count == 1]
    few = sorted((n for n, count in distinct.items() if count < _ENOUGH), key=distinct.__getitem__)
    if lone and accuracy is not None:
        yield (
            f"The estimate of accuracy leaves out {_listed(lone)}, where there is only one "
            "distinct example. Photograph those next."
        )
    elif few:
        yield f"Photograph {_listed(few)} next. About {_ENOUGH} distinct examples a class do well."
    elif weak:
        yield (
            "Add more examples, taken close enough that what tells the classes apart fills the "
            "picture. If that does not help, merge the classes that are confused, or try a "
            "stronger encoder."
        )


def _listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
