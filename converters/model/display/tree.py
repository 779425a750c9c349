"""A model as a tree of plain text."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from converters.common.errors import printable
from converters.common.ties import members_of
from converters.model.interface import GraphModule, kind_of, member_names, source_of

_SIZES = "num_embeddings in_features out_features features num_features input_size hidden_size embed_dim".split()  # noqa: SIM905

# Options worth showing, each with the value at which it is not.
_OPTIONS = {
    "kernel_size": None, "strides": 1, "feature_group_count": 1, "num_heads": None, "num_groups": None,
    "num_layers": 1, "bidirectional": False, "proj_size": None, "batch_first": True, "rate": None, "dropout_rate": 0,
}  # fmt: skip


def _describe(node: Any) -> str:
    if isinstance(node, nnx.Variable):
        value = node.get_value()
        return f"{type(node).__name__} {value.dtype}{list(value.shape)}" if hasattr(value, "shape") else "State"
    if isinstance(node, GraphModule):
        return kind_of(node)
    if not isinstance(node, nnx.Module):
        return getattr(node, "__name__", type(node).__name__)
    fields = vars(node)
    sizes = [str(fields[name]) for name in _SIZES if name in fields]
    options = [
        f"{name}={value}"
        for name, plain in _OPTIONS.items()
        if (value := fields.get(name)) is not None and set(value if isinstance(value, tuple) else [value]) != {plain}
    ]
    if "lora_b" in fields:
        options.append(f"rank={fields['lora_b'].shape[-2]}")
    return f"{type(node).__name__}({', '.join(sizes + options)})"


def _is_member(name: str, module: GraphModule) -> bool:
    value = members_of(module).get(name)
    return isinstance(value, nnx.Module | nnx.Variable) or (callable(value) and name in member_names(module))


def _lines(node: Any, indent: str) -> Iterator[str]:
    if not isinstance(node, GraphModule):
        return
    fields = members_of(node)
    names = [name for name in dict.fromkeys((*member_names(node), *fields)) if _is_member(name, node)]
    for name in names:
        branch, below = ("└─ ", "   ") if name == names[-1] else ("├─ ", "│  ")
        yield printable(f"{indent}{branch}{name}: {_describe(fields[name])}")
        yield from _lines(fields[name], indent + below)


def _title(model: nnx.Module) -> str:
    count = sum(param.size for param in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return printable(f"{_describe(model)}, {count:,} parameters")


def tree(model: nnx.Module) -> str:
    return "\n".join([_title(model), *_lines(model, ""), *differences(model)])


def attention_calls(model: nnx.Module) -> list[str]:
    source = source_of(model)
    if source is None or not source.notes.attention:
        return []
    outcomes = {
        "layer": "a MultiHeadAttention",
        "kernel": "uses the fused kernel, but is not a MultiHeadAttention",
        "none": "not fused",
    }
    lines = (
        f"- {path or 'the model'}: {outcomes[fusion]}{reason and f', because {reason}'}"
        for path, fusion, reason in source.notes.attention
    )
    return ["Attention:", *map(printable, lines)]


def differences(model: nnx.Module) -> list[str]:
    """What the source does that the model does not, and what its file cannot know."""
    if (source := source_of(model)) is None:
        return []
    notes = source.notes
    lines = ["Differs from its source:", *(f"- {caveat}" for caveat in notes.caveats)] if notes.caveats else []
    return [*lines, printable(notes.blind_spots)] if notes.blind_spots else lines


def summary(model: nnx.Module) -> list[str]:
    """How many layers of each kind the graphs call. What lies inside a layer does not count."""
    containers = (module for _, module in nnx.iter_modules(model) if isinstance(module, GraphModule))
    children = {id(child): child for container in containers for child in vars(container).values()}
    layers = (
        child for child in children.values() if isinstance(child, nnx.Module) and not isinstance(child, GraphModule)
    )
    counts = collections.Counter(type(layer).__name__ for layer in layers)
    return [_title(model), *(f"{count:5} {kind}" for kind, count in counts.most_common())]
