"""`add_lora`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array

from converters.adapters.layers import Site, adapt
from converters.adapters.loose import LooseAdapter, connect_adapters, put_beside
from converters.adapters.targets import find_targets
from converters.graph.variables import origin_of
from converters.model.entries import names_by_variable
from converters.model.interface import GraphModule
from fusedops.checks import check_positive


def add_lora(
    model: nnx.Module,
    *,
    rank: int,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    rngs: nnx.Rngs,
) -> None:
    """Adds low-rank adapters (LoRA) to a model's layers, in place. The outputs do not change until you train them.

    Each adapted layer gets two `nnx.LoRAParam`s, `lora_a` and `lora_b`, and acts as if its weight were
    `weight + alpha / rank * lora_a @ lora_b`. Train them with `wrt=nnx.LoRAParam`.

    Args:
      model: a converted model, or any module with `nnx.Linear` layers.
      rank: the inner size of the two factors.
      alpha: scales the update. The default is `rank`, which gives a factor of 1.
      targets: the linear, convolution or embedding layers to adapt. As in PEFT, each target is the end of a layer's
        name, such as "q_proj", or a regular expression for the whole name. By default, all linear layers are adapted
        except the output layer and those with tied weights.
      rngs: random streams for the factors, which are float32 and are initialised as in PEFT.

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
    sites = find_targets(model, targets)

    # One source tensor may have become several of attention's projections. They share `lora_a`, so that together they
    # are one adapter of that tensor, as in PEFT.
    parents = {id(child): id(node) for _, node in nnx.iter_modules(model) for child in vars(node).values()}
    names = names_by_variable(model)
    shared: dict[tuple[int, str], nnx.LoRAParam] = {}
    for site in sites:
        a, b = _new_factors(site, rank, rngs.params())
        if (origin := origin_of(site.weight)) and origin.part.pieces > 1:
            a = shared.setdefault((parents.get(id(site.owner), 0), names[id(site.weight)][0]), a)
        attach(site, a, b, alpha)
    connect_adapters(model)


def attach(site: Site, a: nnx.LoRAParam, b: nnx.LoRAParam, alpha: float, dropout: nnx.Dropout | None = None) -> None:
    """Gives a weight an adapter with these factors. Call `connect_adapters` after the last."""
    adapter = site.owner
    if isinstance(site.owner, GraphModule):
        adapter = LooseAdapter(a, b, alpha, site.transposed)
        put_beside(site, adapter)
    else:
        adapt(adapter, a, b, alpha)
    if dropout is not None:
        adapter.lora_dropout = dropout


def _new_factors(site: Site, rank: int, key: Array) -> tuple[nnx.LoRAParam, nnx.LoRAParam]:
    *inputs, outputs = site.weight.shape[::-1] if site.transposed else site.weight.shape
    if isinstance(site.owner, nnx.Embed):
        a, b = jnp.zeros((*inputs, rank), jnp.float32), jax.random.normal(key, (rank, outputs), jnp.float32)
    else:
        bound = math.prod(inputs) ** -0.5
        a = jax.random.uniform(key, (*inputs, rank), jnp.float32, -bound, bound)
        b = jnp.zeros((rank, outputs), jnp.float32)
    return placed_factors(site, a, b)


def placed_factors(site: Site, a: Array, b: Array) -> tuple[nnx.LoRAParam, nnx.LoRAParam]:
    """Shards each factor along the axes that it has in common with the weight."""
    weight = site.weight.get_value()
    step = -1 if site.transposed else 1
    if isinstance(sharding := getattr(weight, "sharding", None), NamedSharding):
        spec = (*sharding.spec, *[None] * (weight.ndim - len(sharding.spec)))[::step]
        a = jax.device_put(a, sharding.update(spec=jax.P(*spec[:-1], None)))
        b = jax.device_put(b, sharding.update(spec=jax.P(None, spec[-1])))
    return nnx.LoRAParam(a), nnx.LoRAParam(b)
