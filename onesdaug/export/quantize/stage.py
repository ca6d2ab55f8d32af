"""The 8-bit stage of an export: which graphs it makes, under which key, and what it reports."""

from __future__ import annotations

import logging
from functools import partial

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import TEXT, Graph, Precision, Target, graph_names
from onesdaug.bundle.recipe import Recipe
from onesdaug.engines.ort import ort
from onesdaug.export.from_weights.writers import DirectQuantiser
from onesdaug.export.quantize import static
from onesdaug.export.quantize.samples import Samples
from onesdaug.export.quantize.schemes import scheme_for
from onesdaug.export.store import VERSIONS, GraphStore
from onesdaug.files import key_of, refuse_hard_links
from onesdaug.models.encoders.from_weights import PlainEncoder
from onesdaug.models.encoders.text_towers import PlainTextTower
from onesdaug.models.lookup import Models

log = logging.getLogger(__name__)


class EightBitExport:
    """The stage of an export that quantises the graphs to 8 bits, or finds them up to date.

    Every graph's quantisation ranges depend on the whole chain, so one key covers all the 8-bit
    graphs.
    """

    def __init__(
        self,
        store: GraphStore,
        target: Target,
        precision: Precision,
        samples: Samples,
        recipe: Recipe,
        models: Models,
        plain: PlainEncoder | None,
    ) -> None:
        tower = models.text_tower.load() if plain and models.text_tower else None
        self._plain, self._text = plain, tower if isinstance(tower, PlainTextTower) else None
        self._store, self._target, self._samples = store, target, samples
        self._scheme = scheme_for(target, precision)
        names = graph_names(recipe) + [TEXT] * bool(self._text)
        self._names = [name for name in names if name.partition("-")[0] not in store.keep_fp32]
        self._key = key_of(
            [static.VERSION, VERSIONS, ort.__version__, store.common_key],
            [target, precision, sorted(store.keep_fp32)],
            [[one.identity for one in group] for group in (samples.for_ranges, samples.held_out)],
            [models.digests(), recipe.encoder.of_images, recipe.upscaler_sides],
            [recipe.generator.model_dump(exclude={"model"}), recipe.defaults.of_views],
        )
        self._keys = dict.fromkeys(self._names, self._key)
        if models.text_tower and TEXT in self._keys:  # Its tokenizer is no part of the encoder.
            self._keys[TEXT] = key_of(self._key, models.text_tower.digest)
        found = {name: one for name, key in self._keys.items() if (one := store.find(name, key))}
        self.finished = found if len(found) == len(self._names) else {}
        """All the 8-bit graphs if all are up to date. Otherwise empty, and the unquantised graphs
        are needed."""

    def graphs(self, source: Bundle) -> list[Graph]:
        """Return the 8-bit versions of the graphs of `source`, making any that are not stored."""
        graphs = []
        for name in self._names:
            refuse_hard_links(source.path(source.manifest.graphs[name].weights))
        given = source, self._target, self._scheme, self._samples
        plain = self._plain
        quantiser = (
            DirectQuantiser(*given, plain, self._text) if plain else static.Quantiser(*given)
        )
        for name in self._names:
            make = partial(quantiser.write, source.manifest.graphs[name])
            graphs.append(self._store.find_or_make(name, self._keys[name], make))
            _report(graphs[-1])
        return graphs


def _report(graph: Graph) -> None:
    found = graph.quantisation
    assert found is not None
    if found.share:
        log.info(
            f"{graph.name}: {found.share:.0%} of its convolution and linear work is in 8 bits. On "
            f"{found.held_out_images} held-out samples it differs from the unquantised graph by "
            f"{found.error:.3f} (tolerance {found.tolerance:g}). Layers returned to higher "
            f"precision for that: {len(found.returned)}."
        )
    elif found.returned:
        log.warning(
            f"{graph.name} stays in {graph.precision}: with any layer in 8 bits it missed the "
            f"tolerance of {found.tolerance:g}. More varied --samples may help."
        )
    else:
        log.info(f"{graph.name} stays in {graph.precision}: it has no layer worth quantising.")
