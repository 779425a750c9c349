"""Turns the LoRA adapters of Hugging Face's PEFT into ours. The model is converted without them, and then gets them."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from converters.adapters.adding import attach, placed
from converters.adapters.layers import Adapter
from converters.adapters.targets import sites_of_tensors
from converters.export.baseline import remember_baseline
from converters.graph.provenance import Pretrained, SourceAdapter, SourceAdapters
from converters.graph.variables import origin_of
from converters.model.entries import entries, names_by_variable, unused_tensors
from converters.model.interface import set_source, source_of
from converters.model.sites import Site
from converters.model.views import keep_original


def split_off_adapters(module: Any) -> tuple[Any, SourceAdapters]:
    """Returns the module without PEFT's layers, and their adapters."""
    if sys.modules.get("peft") is None:  # then no module can have its layers
        return module, SourceAdapters({})
    from converters.frontends.transformers import peft_layers

    return peft_layers.split(module) if peft_layers.can_split(module) else (module, SourceAdapters({}))


def finish_conversion(model: nnx.Module, adapters: SourceAdapters, rngs: nnx.Rngs | None) -> None:
    """Call it once the weights are placed. It notes them as the baseline, and adds the source's adapters."""
    if adapters.by_weight:
        _remember_what_peft_saves(model, adapters)
    remember_baseline(model)
    if not (adapters.by_weight or adapters.frozen):
        return
    names = names_by_variable(model)
    for _, node in nnx.iter_graph(model):
        is_frozen = isinstance(node, nnx.Param) and not adapters.frozen.isdisjoint(names[id(node)][:1])
        if is_frozen and (origin := origin_of(node)):
            node.set_metadata(origin=dataclasses.replace(origin, is_frozen=True))

    sites = sites_of_tensors(model, adapters.by_weight)
    ours = [adapter for name in sites for adapter in _at_sites(adapters.by_weight[name], sites[name])]
    _keep_originals(model, dict(adapters.originals))
    attach(model, ours, nnx.Rngs(dropout=1) if rngs is None else rngs)  # the model's own streams come from seed 0


def _remember_what_peft_saves(model: nnx.Module, adapters: SourceAdapters) -> None:
    """What PEFT trains beside the adapters is no part of their base, even if it is not trained any further here."""
    source, tensors = source_of(model), entries(model, "torch")
    assert source is not None
    shapes = {name: tensor.spec.shape for name, tensor in unused_tensors(model, "torch")}
    shapes |= {name: entry.shape for name, entry in tensors.items() if not entry.is_constant}
    pretrained = source.pretrained or Pretrained("{}", library="peft", shapes=json.dumps(shapes))
    new = sorted({*pretrained.new, *adapters.biases, *dict(adapters.originals)})
    set_source(model, dataclasses.replace(source, pretrained=pretrained._replace(new=tuple(new))))


def _at_sites(source: SourceAdapter, sites: list[Site]) -> Iterator[Adapter]:
    """A weight has several sites if it is a tied table, or if attention has cut it into its projections."""
    if source.transposed not in (None, sites[0].transposed):
        source = source._replace(a=source.b.mT, b=source.a.mT)
    a, by_weight = placed(sites[0], source.a, "a"), dict[int, Adapter]()
    for site in sites:
        origin = origin_of(site.weight)
        assert origin is not None
        outputs = np.split(np.arange(source.b.shape[-1]), origin.part.pieces)[origin.part.piece]
        magnitude = None if source.magnitude is None else placed(site, source.magnitude[outputs], "magnitude")
        adapter = Adapter(site, a, placed(site, source.b[..., outputs], "b"), source.alpha, source.dropout, magnitude)
        yield by_weight.setdefault(id(site.weight), adapter)._replace(site=site)


def _keep_originals(model: nnx.Module, tensors: dict[str, np.ndarray]) -> None:
    originals = {}
    for name, entry in entries(model, "torch").items() if tensors else ():
        for variable, layout, part in entry.pieces if name in tensors else ():
            piece = np.split(tensors[name], part.pieces, part.axis)[part.piece] if part.pieces > 1 else tensors[name]
            value = layout.to_flax(piece, variable.shape).astype(variable.dtype)
            originals[id(variable)] = jax.device_put(value, variable[...].sharding if variable[...].committed else None)
    for _, layer in list(nnx.iter_modules(model)):
        for name in [name for name, member in vars(layer).items() if id(member) in originals]:
            keep_original(layer, name, originals[id(vars(layer)[name])])
