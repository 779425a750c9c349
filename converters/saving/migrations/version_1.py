"""Opens format 1, which stored all of a module's attributes, under the names that they had in that release."""

from typing import Any

from converters.saving.constructors import Constructor
from converters.saving.parts import MODE_FLAGS, Parts

_RECORDS = {"_source": "source", "_spare": "unused", "_loaded": "loaded"}
_MODEL_ARGUMENTS = {"_kind": "kind", "_order": "order", "_methods": "methods", "_used": "used", "_moved": "moved"}

_COMPUTED = {
    **dict.fromkeys(["nnx.Conv", "nnx.ConvTranspose", "PaddedConv"], ("kernel_shape",)),
    "nnx.GroupNorm": ("group_size", "feature_axis"),
}
"""Attributes that Flax's constructors work out for themselves."""


def migrate(name: str, constructor: Constructor, attributes: dict[str, Any], is_rounded: bool) -> Parts:
    """Format 2 took over format 1's names for its arguments, so nothing here asks Flax what it calls them today."""
    attributes = {key: value for key, value in attributes.items() if key not in MODE_FLAGS}
    records = {_RECORDS[key]: attributes.pop(key) for key in _RECORDS if key in attributes}
    if is_rounded:
        records["input_range"] = attributes.pop("input_range")

    arguments = {key: derive(attributes.__getitem__) for key, derive in constructor.derived.items()}
    if name == "Model":
        arguments |= {new: attributes.pop(old) for old, new in _MODEL_ARGUMENTS.items()}
        arguments |= {key: attributes.pop(key) for key in ("dtype", "precision")}
        arguments["order"] = tuple(member for member in arguments["order"] if member in attributes)
    else:
        # A function or a dtype was left out if it was the constructor's default.
        arguments |= {key: attributes.pop(key) for key in constructor.attributes.split() if key in attributes}
    if arguments.get("mask") is not None:
        attributes["mask"] = arguments["mask"]  # the abstract module keeps only its shape
    for key in _COMPUTED.get(name, ()):
        attributes.pop(key, None)

    # Format 1 took a weight of any shape, so none may be refused for that now.
    return Parts(arguments, members={}, assigned=attributes, records=records)
