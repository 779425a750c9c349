"""Decides which of the weights that the source had frozen stay so."""

from converters.common.caveats import Caveat
from converters.graph.units import Tensor, Unit

_SOME_FROZEN = "frozen in the source, but the filter `nnx.Param` would train them. Use `converters.trainable` instead."
_ALL_FROZEN = (
    "all its weights are frozen in the source, so `converters.trainable` has nothing to train but the layers that you "
    "add. To train its own weights, unfreeze them before you convert it, or use the filter `nnx.Param`."
)


def settle_frozen(root: Unit, is_live: bool) -> None:
    """A file that is frozen throughout was frozen for deployment. A live module was frozen by its user, on purpose."""
    members = (member for _, unit in root.walk() for member in unit.members.values() if isinstance(member, Tensor))
    weights = [tensor for tensor in members if tensor.kind == "parameter" and tensor.array.dtype.kind not in "biu"]
    frozen = [tensor for tensor in weights if tensor.is_frozen]
    if not frozen:
        return
    if len(frozen) < len(weights):
        root.caveats.append(Caveat(tuple(tensor.name for tensor in frozen), _SOME_FROZEN))
    elif is_live:
        root.caveats.append(Caveat(("",), _ALL_FROZEN))
    else:
        for tensor in frozen:
            tensor.is_frozen = False
