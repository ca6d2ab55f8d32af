"""The device's part of adding examples. It changes nothing, so the classifier stays in use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onesdaug import progress
from onesdaug.classifier import class_names
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.classifier.images import ImageStream, InputImage
from onesdaug.classifier.light_views import EncodedViews, ViewCollector
from onesdaug.inputs.reader import Source

if TYPE_CHECKING:
    from onesdaug.classifier.classifier import FewShotClassifier, OnViews


class ExampleEncoder:
    """Encodes labelled images as a classifier's examples were, for its `join`."""

    def __init__(self, owner: FewShotClassifier) -> None:
        self._owner, self._enrolment = owner, owner.enrolment
        self._classifier = replace(owner, settings=owner.enrolment.header.settings)
        """The owner, with the settings of its examples in the place of those of its queries."""

    def read(self, sources: Iterable[Source]) -> ImageStream:
        """Decode and resize labelled images, for `encode`. Any thread may do it."""
        return self._classifier.read(sources, identify=True)

    def encode(
        self,
        examples: ImageStream,
        earlier: Enrolment | None = None,
        on_views: OnViews | None = None,
        before: Sequence[EncodedExamples] = (),
        names: Mapping[str, np.ndarray] | None = None,
    ) -> EncodedExamples:
        """Return the features of examples, and those of their light views and names.

        `before` is the earlier parts of the same addition, which have yet to be joined. `names` is
        the vectors of the classes' names, if those have been read.
        """
        header, having = self._enrolment.header, None
        if header.settings.has_light_views:
            having = [header.examples[self._enrolment.rows[id]] for id in header.light_views]
            having += [one for part in before for one in part.entries if one.id in part.light_views]
        found = self.encode_images(examples, earlier, on_views, having)
        if names is None:
            labels = {entry.label for entry in found.entries}
            names = class_names.name_vectors(self._enrolment, self._classifier.chain, labels)
        references = self._owner.with_references.arrays["references"]
        return replace(found, names=names, references=references)

    def light_views_of(self, file: Path, give_way: Callable[[], None]) -> EncodedViews:
        """Return the light views of one file. `give_way` is called before each is encoded."""
        loader, rows = self._classifier.loader(), []
        for view in loader.light_views(loader.load(Source(file))):
            give_way()
            ((_, features),) = self._classifier.embed(ImageStream([view]))
            rows.append(features[0])
        *views, fingerprint = rows
        return EncodedViews(np.array(views), fingerprint)

    def encode_images(
        self,
        images: ImageStream,
        earlier: Enrolment | None = None,
        on_views: OnViews | None = None,
        with_light_views: Sequence[EnrolledExample] | None = None,
    ) -> EncodedExamples:
        """Encode labelled images as the examples were. None is encoded that is already known.

        If `with_light_views` lists the examples that have those, each class gets its share of them.
        """
        enrolment = self._enrolment
        precision = self._owner.precision if images.total != 0 else None
        reusable = earlier and earlier.is_made_like(enrolment.with_header(precision=precision))
        stores = [earlier, enrolment] if earlier and reusable else [enrolment]
        entries, known = list[EnrolledExample](), dict[str, Any]()
        stored_views = {id: one for store in stores for id, one in store.light_views.items()}
        views = ViewCollector(with_light_views or (), stored_views)

        def unknown() -> Iterator[InputImage]:
            for image in images:
                progress.update("enrolling", len(entries), images.total)
                number = str(len(enrolment.features) + len(entries))
                name = image.name or Path(image.path or number).name
                entries.append(EnrolledExample.of(str(image.label), name, image.id))
                if image.id not in known:
                    stored = (store.features_of(image.id) for store in stores)
                    known[image.id] = next((one for one in stored if one is not None), None)
                    if known[image.id] is None:
                        yield image
                if with_light_views is not None and views.wants(entries[-1]):
                    yield from self._classifier.loader().light_views(image)

        for image, features in self._classifier.embed(ImageStream(unknown()), on_views):
            if known[image.id] is None:
                known[image.id] = features
            else:  # An image comes before its light views.
                views.add(image.id, features[0])
        rows = np.array([known[entry.id] for entry in entries], np.float32)
        rows = rows.reshape(-1, *enrolment.features.shape[1:])
        return EncodedExamples(entries, rows, precision, light_views=views.collected())
