"""Preparing the process before a job imports torch and the model libraries."""

from __future__ import annotations

import os
from functools import cache

from onesdaug import progress
from onesdaug.errors import require


def prefer_huge_pages() -> None:
    """Have torch allocate huge pages, which cuts a CPU training step's time by a third.

    Call it before torch is imported.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@cache
def start_torch() -> None:
    """Import the model libraries, and silence all but their download bars and errors.

    What they would warn of, export checks for itself.
    """
    require("export", "Any model but SigLIP and DINOv2 in their published layouts")
    progress.update("starting torch")
    import diffusers
    import huggingface_hub.utils
    import transformers

    downloads_shown = not huggingface_hub.utils.are_progress_bars_disabled()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    if downloads_shown:
        huggingface_hub.utils.enable_progress_bars()
