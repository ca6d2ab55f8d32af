"""A graph with each layer in two precisions, so that any mix of them is quick to write."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from onesdaug import progress
from onesdaug.engines.host import release_memory
from onesdaug.export.forms import save_with_weights
from onesdaug.export.quantize import qdq
from onesdaug.export.quantize.calibration import key_of_value, measure_ranges
from onesdaug.export.quantize.layers import Layer, find_layers, find_sites, split_doublings
from onesdaug.export.quantize.schemes import Scheme

_FEW_ROWS = 2
"""Layers with at most this many input rows, such as the time embedding's, are not quantised.

With one row for each guidance branch they do almost no work, and their error would reach every
pixel.
"""
_SITES_BETWEEN_RELEASES = 20
"""Each site leaves a small graph behind, with an FP32 copy of its weights."""


@dataclass(frozen=True)
class LayerGroup:
    """Layers that read the same activation, and so go to 8 bits together."""

    names: tuple[str, ...]
    results: tuple[str, ...]
    """The names of their outputs in the graph."""
    share: float
    """Their share of the operations of all convolutions and linear layers, from 0 to 1."""
    noise: float
    """The variance that rounding is expected to add to their outputs, relative to their own."""


@dataclass(frozen=True)
class Mixer:
    """A saved graph with an 8-bit twin beside each quantisable layer, from which mixes are made."""

    path: Path
    choices: list[LayerGroup]

    @classmethod
    def prepare(
        cls,
        marked: Path,
        scratch: Path,
        runs: Iterable[Mapping[str, np.ndarray]],
        scheme: Scheme,
        dtype: ir.DataType,
    ) -> Mixer:
        """Measure quantisation ranges on `runs`, and write the graph and its twins in `scratch`."""
        name = marked.name.partition(".")[0]
        plain, path = (scratch / f"{name}.{stage}.onnx" for stage in ("plain", "twins"))
        _write_plain(marked, plain)
        release_memory()
        choices = _write_twins(plain, path, runs, scheme, dtype)
        release_memory()
        Path(f"{plain}.data").unlink(missing_ok=True)
        return cls(path, choices)

    def model(self, chosen: Collection[LayerGroup]) -> ir.Model:
        """Return the marked graph with these layers in 8 bits. Its weights stay beside `path`."""
        model = ir.load(self.path)
        values = ir.convenience.create_value_mapping(model.graph)
        for result in (result for choice in chosen for result in choice.results):
            twin = values[qdq.twin_name(result)]
            twin.shape = values[result].shape
            values[result].replace_all_uses_with(twin)
        RemoveUnusedNodesPass()(model)
        return model


def _write_plain(marked: Path, path: Path) -> None:
    model = ir.load(marked)
    split_doublings(model.graph)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    model.opset_imports[""] = max(model.opset_imports[""], qdq.OPSET)
    save_with_weights(model, path, f"{path.name}.data")


def _write_twins(
    plain: Path,
    path: Path,
    runs: Iterable[Mapping[str, np.ndarray]],
    scheme: Scheme,
    dtype: ir.DataType,
) -> list[LayerGroup]:
    model, name = ir.load(plain), plain.name.partition(".")[0]
    layers = find_layers(model.graph)
    ranges = measure_ranges(plain, layers, runs) if layers else {}

    def rows(layer: Layer) -> float:
        return ranges[key_of_value(layer.result, layer)].rows

    def work(some: list[Layer]) -> float:
        return sum(rows(layer) * math.prod(layer.shape) for layer in some)

    sites = find_sites([layer for layer in layers if rows(layer) > _FEW_ROWS], dtype)
    choices, total = [], work(layers)
    for done, site in enumerate(sites):
        progress.update(f"{name}: quantising the layers", done, len(sites))
        choices.append(
            LayerGroup(
                tuple(dict.fromkeys(layer.name for layer in site.layers)),
                tuple(str(layer.result.name) for layer in site.layers),
                work(site.layers) / total,
                qdq.add_twins(model.graph, site, ranges, scheme),
            )
        )
        if done % _SITES_BETWEEN_RELEASES == _SITES_BETWEEN_RELEASES - 1:
            release_memory()
    save_with_weights(model, path, f"{path.name}.data")
    return choices
