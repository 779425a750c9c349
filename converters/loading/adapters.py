"""Turns the LoRA adapters of Hugging Face's PEFT into ours. The model is converted without them, and then gets them."""

import dataclasses
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.adapters.adding import attach, placed_factors
from converters.adapters.loose import connect_adapters
from converters.adapters.targets import sites_of_tensors
from converters.export.baseline import remember_baseline
from converters.graph.provenance import SourceAdapters
from converters.graph.variables import origin_of
from converters.layers import Dropout
from converters.model.entries import names_by_variable


def split_off_adapters(module: Any) -> tuple[Any, SourceAdapters]:
    """Returns a model of transformers without PEFT's layers, and their adapters. Any other module stays as it is."""
    if sys.modules.get("peft") is None:  # then no module can have its layers
        return module, SourceAdapters({})
    from converters.frontends.transformers import peft_layers

    return peft_layers.split(module) if peft_layers.can_split(module) else (module, SourceAdapters({}))


def finish_conversion(model: nnx.Module, adapters: SourceAdapters, rngs: nnx.Rngs | None) -> None:
    """Call it once the weights are placed. It notes them as the baseline, and adds the source's adapters."""
    remember_baseline(model)
    if not (adapters.by_weight or adapters.frozen):
        return
    names = names_by_variable(model)
    for _, node in nnx.iter_graph(model):
        is_frozen = isinstance(node, nnx.Param) and not adapters.frozen.isdisjoint(names[id(node)][:1])
        if is_frozen and (origin := origin_of(node)):
            node.set_metadata(origin=dataclasses.replace(origin, is_frozen=True))

    rngs = nnx.Rngs(dropout=1) if rngs is None else rngs  # the model's own streams come from seed 0
    for name, sites in sites_of_tensors(model, adapters.by_weight).items():
        adapter, shared_a = adapters.by_weight[name], None
        for site in sites:  # several, if attention has cut the weight into its projections
            origin = origin_of(site.weight)
            assert origin is not None
            columns = np.split(adapter.b, origin.part.pieces, axis=1)[origin.part.piece]
            a, b = placed_factors(site, jnp.asarray(adapter.a), jnp.asarray(columns))
            shared_a = a if shared_a is None else shared_a
            dropout = Dropout(adapter.dropout, deterministic=True, rngs=rngs) if adapter.dropout else None
            attach(site, shared_a, b, adapter.alpha, dropout)
    connect_adapters(model)
