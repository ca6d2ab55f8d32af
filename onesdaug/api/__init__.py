"""The Python interface. Import its names from `onesdaug`."""

from onesdaug.api.augmenter import Augmenter
from onesdaug.api.classifier import Classifier
from onesdaug.api.loaded import LoadedBundle, load_bundle
from onesdaug.fewshot.result import Result

__all__ = ["Augmenter", "Classifier", "LoadedBundle", "Result", "load_bundle"]
