"""The one object that holds a bundle, the examples and the fitted head, and its file."""

from onesdaug.classifier.classifier import FewShotClassifier, bundle_for, head_of, open_classifier

__all__ = ["FewShotClassifier", "bundle_for", "head_of", "open_classifier"]
