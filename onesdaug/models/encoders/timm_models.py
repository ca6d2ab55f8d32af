"""A timm checkpoint, as timm or transformers saved it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import timm
from timm.data import create_transform
from timm.models import load_state_dict
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.models.encoders.networks import create_timm
from onesdaug.models.encoders.pixels import PixelFormat
from onesdaug.models.sources import ModelSource
from onesdaug.models.weights import LoadReport

_WRAPPER = "timm_model."
"""The prefix that transformers puts on each weight of a timm model."""


def states_preprocessing(config: dict[str, Any]) -> bool:
    """Return whether a timm config has a data configuration, as all that timm writes do."""
    return config.get("model_type") != "timm_wrapper" or bool(config.get("pretrained_cfg"))


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config that timm can build from. Raise if timm lacks its architecture."""
    name = config["architecture"]
    if not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    if states_preprocessing(config):
        return config
    return config | {"pretrained_cfg": timm.get_pretrained_cfg(name).to_dict(remove_source=True)}


def is_wrapped(files: Sequence[Path]) -> bool:
    """Return whether the weights have the names that transformers gives them."""
    return any(name.startswith(_WRAPPER) for name in _read(files))


def load_timm(source: ModelSource, config: dict[str, Any], files: Sequence[Path]) -> nn.Module:
    """Load the network without its classifier, from a weights file or an index and its shards."""
    state = {name.removeprefix(_WRAPPER): value for name, value in _read(files).items()}

    def load(**options: int) -> nn.Module:
        weights = {"state_dict": state, "source": None, "file": None}
        return create_timm(config, pretrained=True, pretrained_cfg_overlay=weights, **options)

    # timm stops being strict once the classifier is dropped, and returns no report.
    with _recording() as reports:
        try:
            network = load(num_classes=0)
        except RuntimeError:
            for report in reports:
                report.check(source, files[0], allow_extra=False)
            raise
    LoadReport(reports[0].missing, reports[0].extra).check(source, files[0])
    if reports[0].extra:
        # They may be parts of the classifier. With that in place, timm is strict again.
        with _recording() as reports:
            try:
                load()
            except RuntimeError:
                for report in reports:
                    LoadReport((), report.extra).check(source, files[0], allow_extra=False)
    network.pretrained_cfg.pop("state_dict")  # type: ignore[operator, union-attr]
    return network


def _read(files: Sequence[Path]) -> dict[str, Tensor]:
    shards = [load_state_dict(str(file)) for file in files if file.suffix != ".json"]
    return {name: value for shard in shards for name, value in shard.items()}


@contextmanager
def _recording() -> Iterator[list[LoadReport]]:
    """Record what `load_state_dict` finds, on any network that is built inside the block.

    The list is empty until weights are loaded, and then holds the whole network's report.
    """
    reports: list[LoadReport] = []
    watched: set[nn.Module] = set()
    mismatched: list[tuple[str, Sequence[int], Sequence[int]]] = []

    def before(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        if not prefix:
            mismatched[:] = [
                (name, state[name].shape, value.shape)
                for name, value in module.state_dict().items()
                if name in state and state[name].shape != value.shape
            ]

    def after(_: nn.Module, keys: Any) -> None:
        reports[:] = [LoadReport(keys.missing_keys, keys.unexpected_keys, mismatched)]

    def watch(parent: nn.Module, *_: object) -> None:
        if parent not in watched:
            watched.add(parent)
            hooks.enter_context(parent.register_load_state_dict_pre_hook(before))
            hooks.enter_context(parent.register_load_state_dict_post_hook(after))

    with ExitStack() as hooks, register_module_module_registration_hook(watch):
        yield reports


def timm_pixels(data: Mapping[str, Any]) -> PixelFormat:
    """Return the pixel format that a timm data configuration describes."""
    channels, height, width = data["input_size"]
    if (channels, height) != (3, width) or data["crop_mode"] not in ("center", "squash"):
        raise ValueError(
            "only square RGB input with a centre or squash crop is supported, and it takes "
            f"{data['input_size']} with a {data['crop_mode']} crop"
        )
    preprocessing = Preprocessing(
        resize=math.floor(height / data["crop_pct"]),
        crop=height,
        squash=data["crop_mode"] == "squash",
        filter=data["interpolation"],
        odd_margin="round",
    )
    return PixelFormat(preprocessing, data["mean"], data["std"], create_transform(**data))
