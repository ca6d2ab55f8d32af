"""The text tower of CLIP or SigLIP: sentences in, vectors in the space of image features out."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.engines.device import Engine
from onesdaug.errors import BackendError
from onesdaug.fewshot.vectors import unit

PROMPTS = ("a photo of {}.", "{}")
_WORD_BREAK = re.compile(r"[\s_/-]+|(?<=[a-z])(?=[A-Z])")


def tokenize(tokenizer_json: str, sentences: Sequence[str]) -> np.ndarray:
    """Return (sentences, length) token numbers, from a tokenizer that pads and truncates."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    if not hasattr(tokenizer, "encode"):  # Another package may have upgraded it past our bound.
        raise BackendError(
            f"The installed tokenizers {tokenizers.__version__} cannot read class names. Run: "
            'pip install "tokenizers<1"'
        )
    tokenizer.encode_special_tokens = True  # A class that is named "</s>" is only text.
    return np.array([tokenizer.encode(sentence).ids for sentence in sentences], np.int32)


class TextEncoder:
    """Runs a bundle's text graph, with the tokenizer that is stored beside it."""

    def __init__(self, bundle: Bundle, engine: Engine) -> None:
        assert engine.graph.tokenizer is not None  # The manifest's validator saw to it.
        self._tokenizer = bundle.path(engine.graph.tokenizer, verify=True).read_text("utf-8")
        self._engine = engine

    def encode(self, sentences: Sequence[str]) -> np.ndarray:
        """Return (sentences, width). Each runs alone, so no vector depends on its neighbours."""
        rows = tokenize(self._tokenizer, sentences)
        return np.vstack([self._engine.run_once({"tokens": r[None]})["features"] for r in rows])

    def encode_names(self, texts: Sequence[str]) -> np.ndarray:
        """Return (texts, width): a vector of length 1 for each class's name or description."""
        vectors = []
        for done, text in enumerate(texts):
            progress.update("reading the class names", done, len(texts))
            words = words_of(text).rstrip(".")
            vectors.append(unit(unit(self.encode([one.format(words) for one in PROMPTS])).mean(0)))
        return np.array(vectors, np.float32)


def words_of(name: str) -> str:
    """Turn a class's name, such as `Granny-Smith` or `ankleBoot`, into lower-case words."""
    return _WORD_BREAK.sub(" ", name).strip().lower()
