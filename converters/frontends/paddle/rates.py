"""The factor that each weight of a live Paddle layer has for the optimizer's learning rate."""

from typing import Any

from converters.common.caveats import Caveat
from converters.graph.units import Unit


def note_learning_rates(root: Unit, layer: Any) -> None:
    """Freezes the weights whose factor is 0, and adds a caveat for each other factor but 1."""
    weights = layer.state_dict()
    for tensor in sorted(root.tensors, key=lambda tensor: tensor.name):
        if tensor.kind != "parameter" or tensor.name not in weights:
            continue
        weight = weights[tensor.name]
        factor = getattr(weight, "optimize_attr", {}).get("learning_rate", 1)
        if factor == 0:
            tensor.is_frozen = True
        elif factor != 1 and not tensor.is_frozen:
            text = (
                f"its `learning_rate` is {factor} times the optimizer's, and optax does not know that. Use "
                f"`optax.chain(tx, optax.masked(optax.scale({factor}), mask))`, where `mask` is True for these weights."
            )
            root.caveats.append(Caveat((tensor.name,), text))
