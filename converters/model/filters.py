"""Filters for Flax's `wrt=`, `nnx.DiffState` and `nnx.state`."""

from typing import Any

from flax import nnx

from converters.graph.variables import origin_of

_QUANTIZED = (("array", "qvalue"), ("array", "scale"), ("array", "zero_point"))
"""How the paths of the parts of Qwix's weights end."""


def trainable(path: tuple[Any, ...], variable: Any) -> bool:
    """A Flax filter that selects every `nnx.Param` that was neither frozen in the source nor quantised by Qwix.

    It also selects the layers that you add. Pass it both to the optimizer, as in
    `nnx.Optimizer(model, tx, wrt=trainable)`, and to the gradient, as in
    `nnx.grad(loss, argnums=nnx.DiffState(0, trainable))`.

    Examples:
      >>> import torch
      >>> source = torch.nn.Sequential(torch.nn.Linear(4, 8))
      >>> source[0].bias.requires_grad = False
      >>> model = converters.load_model(torch.jit.script(source))  # warns of the frozen bias
      >>> [path for path, _ in nnx.to_flat_state(nnx.state(model, converters.trainable))]
      [('0', 'kernel')]
    """
    if isinstance(variable, nnx.LoRAParam):  # Qwix's have the metadata of their weight
        return True
    if not isinstance(variable, nnx.Param) or tuple(path[-2:]) in _QUANTIZED:
        return False
    origin = origin_of(variable)
    return origin is None or not origin.is_frozen
