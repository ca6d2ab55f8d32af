"""The Python interface. Import its names from `onesdaug`."""

from onesdaug.api.augmenter import Augmenter
from onesdaug.api.classifier import Classifier
from onesdaug.api.loaded import LoadedBundle, load_bundle
from onesdaug.api.watching import Watch
from onesdaug.fewshot.result import Result
from onesdaug.watch.events import Event

__all__ = ["Augmenter", "Classifier", "Event", "LoadedBundle", "Result", "Watch", "load_bundle"]
