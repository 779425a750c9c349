"""Names a new layer's tensors as a Paddle program names its variables."""

import re
from collections.abc import Collection

from converters.graph.provenance import Source

_ROLES = {
    "weight": ("w_0", "w|weights?|scale"),
    "bias": ("b_0", "b|bias|offset"),
    "_mean": ("w_1", "mean"),
    "_variance": ("w_2", "variance"),
}
"""For each tensor of a layer, how Paddle ends its name by default, and the other endings that programs use."""


def program_name(name: str, source: Source, taken: Collection[str]) -> str:
    """`linear_1.w_0` for `linear_1.weight`: the name of the variable that it replaces, if there was one."""
    layer, _, role = name.rpartition(".")
    if role not in _ROLES or "." in layer:
        return name
    default, others = _ROLES[role]
    pattern = re.compile(rf"{re.escape(layer)}_({default}|({others})(_0)?)")
    replaced = (spec.name for spec in source.program.records if spec.name not in taken)
    return next((old for old in replaced if pattern.fullmatch(old.replace(".", "_"))), f"{layer}.{default}")
