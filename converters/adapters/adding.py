"""`add_lora`."""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike

from converters.adapters.layers import Adapter, adapt
from converters.adapters.loose import LooseAdapter, connect_adapters, put_beside
from converters.adapters.targets import find_targets
from converters.common.trees import walk
from converters.graph.variables import origin_of
from converters.layers import Dropout, TiedLinear
from converters.model.entries import names_by_variable
from converters.model.interface import GraphModule
from converters.model.sites import Site
from fusedops.checks import check_positive


def add_lora(
    model: nnx.Module,
    *,
    rank: int,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] | None = None,
    rngs: nnx.Rngs,
) -> None:
    """Adds low-rank adapters (LoRA) to a model's layers, in place. The outputs do not change until you train them.

    Each adapted layer gets two `nnx.LoRAParam`s, `lora_a` and `lora_b`, and acts as if its weight were
    `weight + alpha / rank * lora_a @ lora_b`. Train them with `wrt=nnx.LoRAParam`.
    `nnx.view(model, use_adapters=False)` then gives the model without them, and copies no weight.

    Args:
      model: a converted model, or any module with `nnx.Linear` layers.
      rank: the inner size of the two factors.
      alpha: scales the update. The default is `rank`, which gives a factor of 1.
      dropout: the rate of dropout on each adapter's input, which follows `train()` and `eval()`.
      targets: the linear, convolution or embedding layers, or the stacked experts, to adapt. As in PEFT, each target is
        the end of a name, such as "q_proj", or a regular expression for the whole name. By default, all linear layers
        and experts are adapted, except the output layer and those with tied weights. An embedding and the output layer
        that is tied to it share one adapter.
      rngs: random streams for the factors, which are float32 and are initialised as in PEFT, and for dropout.

    Raises:
      ConversionError: if a target matches no layer, or a layer that cannot be adapted. The model is then unchanged.

    Examples:
      >>> rngs = nnx.Rngs(0)
      >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.relu, nnx.Linear(6, 3, rngs=rngs))
      >>> converters.add_lora(model, rank=2, rngs=rngs)
      >>> model.layers[0].lora_a.shape, model.layers[0].lora_b.shape
      ((4, 2), (2, 6))
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"`model` must be an nnx.Module, but is a {type(model).__name__}.")
    check_positive(rank=rank)
    alpha = float(rank if alpha is None else alpha)
    if not 0 < alpha < math.inf:
        raise ValueError(f"`alpha` must be a positive number, but is {alpha}.")
    if not 0 <= dropout < 1:
        raise ValueError(f"`dropout` must be at least 0 and below 1, but is {dropout}.")
    weights = find_targets(model, targets)

    # One source tensor may have become several of attention's projections. They share `lora_a`, so that together they
    # are one adapter of that tensor, as in PEFT.
    parents = {id(child): id(node) for _, node in nnx.iter_modules(model) for child in vars(node).values()}
    names = names_by_variable(model)
    shared: dict[tuple[int, str], nnx.LoRAParam] = {}
    adapters = []
    for sites in weights:
        first = sites[0]
        a, b = _new_factors(first, rank, rngs.params())
        if (origin := origin_of(first.weight)) and origin.part.pieces > 1:
            a = shared.setdefault((parents.get(id(first.owner), 0), names[id(first.weight)][0]), a)
        adapters += [Adapter(site, a, b, alpha, float(dropout)) for site in sites]
    attach(model, adapters, rngs)


def attach(model: nnx.Module, adapters: Sequence[Adapter], rngs: nnx.Rngs) -> None:
    """Puts each adapter at its site in `model`. Its dropout starts in the mode that the model is in."""
    modes = (getattr(module, "deterministic", None) for _, module in walk(model) if isinstance(module, nnx.Module))
    is_eval = next((mode for mode in modes if mode is not None), False)
    # These come first, so that `rngs` without a stream for them leaves the model unchanged.
    dropouts = [
        Dropout(adapter.dropout, deterministic=is_eval, rngs=rngs) if _drops(adapter) else None for adapter in adapters
    ]
    for adapter, dropout in zip(adapters, dropouts, strict=True):
        site, a, b, alpha = adapter[:4]
        factors = site.owner
        if isinstance(site.owner, GraphModule):
            factors = LooseAdapter(a, b, alpha, site.transposed)
            put_beside(site, factors)
        else:
            adapt(factors, a, b, alpha)
        if dropout is not None:
            factors.lora_dropout = dropout
        if adapter.magnitude is not None:
            factors.lora_magnitude = adapter.magnitude
    connect_adapters(model)


def _drops(adapter: Adapter) -> bool:
    takes_ids = adapter.site.is_table and not isinstance(adapter.site.owner, TiedLinear)
    return adapter.dropout > 0 and not takes_ids


def _new_factors(site: Site, rank: int, key: Array) -> tuple[nnx.LoRAParam, nnx.LoRAParam]:
    *inputs, outputs = site.ordered(site.weight.shape)
    experts = inputs[:1] if site.is_stack else []
    if site.is_table:
        a, b = jnp.zeros((*inputs, rank), jnp.float32), jax.random.normal(key, (rank, outputs), jnp.float32)
    else:
        bound = math.prod(inputs[len(experts) :]) ** -0.5
        a = jax.random.uniform(key, (*inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((*experts, rank, outputs), jnp.float32)
    return placed(site, a, "a"), placed(site, b, "b")


def placed(site: Site, array: ArrayLike, role: Literal["a", "b", "magnitude"]) -> nnx.LoRAParam:
    """Shards a part of an adapter along the axes that it has in common with the weight."""
    weight = site.weight.get_value()
    if not isinstance(sharding := getattr(weight, "sharding", None), NamedSharding):
        return nnx.LoRAParam(jnp.asarray(array))
    *inputs, outputs = site.ordered((*sharding.spec, *[None] * (weight.ndim - len(sharding.spec))))
    experts = inputs[:1] if site.is_stack else []
    spec = {"a": (*inputs, None), "b": (*experts, None, outputs), "magnitude": (outputs,)}[role]
    return nnx.LoRAParam(jax.device_put(array, sharding.update(spec=jax.P(*spec))))
