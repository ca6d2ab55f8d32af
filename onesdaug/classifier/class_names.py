"""The vectors of class names and descriptions, which a bundle's text tower computes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from onesdaug import limits
from onesdaug.bundle import Bundle
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.errors import InputError, for_caller
from onesdaug.runtime.shared import SharedChain
from onesdaug.text import storable


def are_used(enrolment: Enrolment, bundle: Bundle) -> bool:
    """Return whether class names are on, and the bundle has a text tower to read them."""
    return enrolment.header.settings.names and bundle.reads_names


def check_names(enrolment: Enrolment, bundle: Bundle, classes: Iterable[str]) -> None:
    """Refuse a new class that would have no vector of its name, among classes that have them."""
    header = enrolment.header
    new = set(classes) - set(header.named)
    if new and header.named and header.settings.names and not bundle.reads_names:
        raise InputError(
            f"These classes use their names, and {bundle.folder} has no text tower to read the "
            f"name {min(new)!r}. Add it with the bundle that made them, or turn names off with "
            f"{for_caller('--no-names', 'names=False')}."
        )


def described(
    enrolment: Enrolment, bundle: Bundle, texts: Collection[tuple[str, str]]
) -> Enrolment:
    """Return a copy in which these classes have these descriptions, with no vectors yet."""
    if not texts:
        return enrolment
    if not are_used(enrolment, bundle):
        raise InputError(
            "A description needs class names to be on, and a bundle with the text tower of CLIP or "
            "SigLIP, such as that of `onesdaug export --recipe edge`."
        )
    given: dict[str, str] = {}
    for label, words in texts:
        if given.setdefault(label, text := storable(words.strip() or label)) != text:
            raise InputError(f"The class {label!r} is given two descriptions. Keep one.")
        if (
            not 0 < len(label.strip()) <= limits.NAME_LENGTH
            or len(text) > limits.DESCRIPTION_LENGTH
        ):
            raise InputError(
                f"A class's name has 1 to {limits.NAME_LENGTH} characters, and its description at "
                f"most {limits.DESCRIPTION_LENGTH:,}. Correct {label[:40]!r}."
            )
    before = enrolment.header.descriptions
    kept = {
        n: v for n, v in enrolment.name_vectors.items() if given.get(n) in (None, before.get(n))
    }
    changed = enrolment.with_header(descriptions=before | given, named=[]).with_names(kept)
    limits.check_size(len(changed.counts), 0, "The enrolment")
    return changed


def name_vectors(
    enrolment: Enrolment,
    chain: SharedChain,
    classes: Iterable[str] = (),
    earlier: Sequence[Enrolment] = (),
) -> dict[str, np.ndarray]:
    """Return the vectors of the enrolled names and of `classes`.

    Only a text that neither this nor an `earlier` enrolment has needs the text tower.
    """
    descriptions, known = enrolment.header.descriptions, dict[str, np.ndarray]()
    texts = {name: descriptions.get(name, name) for name in sorted({*classes, *enrolment.counts})}
    for one in (*earlier, enrolment):
        known |= {one.header.descriptions.get(n, n): v for n, v in one.name_vectors.items()}
    missing = [name for name, text in texts.items() if text not in known]
    for one in (*earlier, enrolment):
        check_names(one, chain.bundle, missing)
    if missing and are_used(enrolment, chain.bundle):
        new = [texts[name] for name in missing]
        with chain.locked() as running:
            known.update(zip(new, running.text_encoder.encode_names(new), strict=True))
    return {name: known[text] for name, text in texts.items() if text in known}
