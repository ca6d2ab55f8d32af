"""The stored bundle: its recipe, its manifest, safe editing and its tuned settings."""

from onesdaug.bundle.folder import Bundle

__all__ = ["Bundle"]
