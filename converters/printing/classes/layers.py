"""The specs for layers and Variables."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fusedops
from converters import layers
from converters.common.processes import gather
from converters.common.ties import members_of
from converters.common.trees import Path
from converters.functional import get_state
from converters.graph.variables import Static
from converters.int8.layers import Rounded, make_float
from converters.printing.classes.specs import Build, Code, Constant, Spec
from converters.printing.syntax import Symbol, Unwritable, dtype_symbol
from converters.saving.constructors import CONSTRUCTORS, Constructor
from converters.saving.parts import MODE_FLAGS
from converters.saving.storable import FUNCTIONS
from fusedops import mmdnn
from fusedops.recurrent import CellParams

_CONSTRUCTORS = {constructor.cls: constructor for constructor in CONSTRUCTORS.values()}
_CONSTRUCTORS |= {fusedops.Linear: CONSTRUCTORS["nnx.Linear"], fusedops.Conv: CONSTRUCTORS["nnx.Conv"]}
_FASTER: dict[type, type] = {nnx.Linear: fusedops.Linear, nnx.Conv: fusedops.Conv}
_MODULES = {"nnx": nnx, "fusedops": fusedops, "fusedops.mmdnn": mmdnn, "L": layers}
_KERNELS = ("dot_general", "conv_general_dilated", "implementation")
"""These choose a back end, and change no result."""
_FEATURES = "in_features out_features features num_features input_size hidden_size embed_dim"
_ROLES = {**dict.fromkeys(_FEATURES.split(), "features"), "num_embeddings": "rows", "num_heads": "shape"}
_MOST_WRITTEN = 8
"""A buffer with more elements than this gets its values from the weights alone, unless they follow a formula."""


def _public_name(cls: type) -> str | None:
    found = (prefix for prefix, module in _MODULES.items() if getattr(module, cls.__name__, None) is cls)
    return next((f"{prefix}.{cls.__name__}" for prefix in found), None)


def _constructor_of(layer: Any) -> Constructor:
    if type(layer) not in _CONSTRUCTORS or not (_public_name(type(layer)) or isinstance(layer, CellParams)):
        raise Unwritable(f"it holds a {type(layer).__name__}, whose code is not ours")
    if isinstance(layer, nnx.Sequential | nnx.LoRA | nnx.LoRALinear):
        raise Unwritable(f"it holds an nnx.{type(layer).__name__}, which the source did not have")
    return _CONSTRUCTORS[type(layer)]


def _plain(name: str, value: Any) -> Any:
    """The value of an argument, as a constant of Python or a `Symbol`."""
    if name.endswith("dtype") and value is not None:
        return dtype_symbol(np.dtype(value).name) if np.dtype(value).itemsize < 8 else Symbol("jnp.float64")
    if isinstance(value, jax.lax.Precision):
        return value.name.lower()
    if isinstance(value, tuple | list):
        items = tuple(_plain("", item) for item in value)
        is_uniform = name in ("strides", "kernel_dilation", "input_dilation") and len(set(items)) == 1
        is_even = name == "padding" and len(set(np.ravel(items))) == 1
        return int(np.ravel(items)[0]) if is_uniform or is_even else items
    if isinstance(value, float):
        return float(f"{value:.12g}")  # a momentum is one minus PyTorch's
    if not isinstance(value, int | str | None):
        raise Unwritable(f"a layer has a {type(value).__name__} as its `{name or 'argument'}`")
    return value


@functools.cache
def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Those of its constructor, and of those to which that passes its other arguments."""
    found: dict[str, inspect.Parameter] = {}
    for owner in (owner for owner in cls.__mro__[:-1] if "__init__" in vars(owner)):
        own = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        found |= {p.name: p for p in own if p.name not in found and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return dict(sorted(found.items(), key=lambda item: item[1].kind))


def _arguments(layer: Any) -> tuple[type, dict[str, Any]]:
    """The public class, and its arguments."""
    cls, given = _FASTER.get(type(layer), type(layer)), _constructor_of(layer).arguments_of(layer)
    given = {name: value for name, value in given.items() if name not in _KERNELS}
    if isinstance(layer, nnx.Embed) and layer.dtype == layer.param_dtype:
        given["dtype"] = None
    is_plain = given.get("padding_idx") is None and given.get("dtype") is None and "_borrows" not in vars(layer)
    if cls is layers.Embed and is_plain and layer.embedding.dtype == jnp.float32:
        cls, given = nnx.Embed, {name: value for name, value in given.items() if name != "padding_idx"}
    if cls is fusedops.Conv and set(layer.kernel_size) == {1} and _plain("padding", layer.padding) == 0:
        given["padding"] = "SAME"  # the default, which adds nothing here
    if cls in (layers.LayerNorm, layers.RMSNorm) and layer.reduction_axes == layer.feature_axes == -1:
        del given["use_fast_variance"]  # our kernel has no such choice
    if cls is fusedops.MultiHeadAttention:
        usual = {"num_kv_heads": layer.num_heads, "head_dim": layer.embed_dim / layer.num_heads}
        usual |= {"kdim": layer.embed_dim, "vdim": layer.embed_dim, "scale": layer.head_dim**-0.5}
        given |= {name: None for name, value in usual.items() if given[name] == value}
        given |= {"use_bias": getattr(layer.q_proj, "bias", None) is not None}
        given |= {name: getattr(layer.q_proj, name) for name in ("dtype", "param_dtype")}
    if isinstance(layer, fusedops.BatchNorm | fusedops.StaticBatchNorm) and layer.scale is not None:
        given["param_dtype"] = layer.scale.dtype
    if cls in (mmdnn.BidEmbAtt, mmdnn.BidEmbGrnnAtt, mmdnn.BidEmbGrnnAtt2):
        given = {"embedding": layer.embedding, **given}
    if cls is mmdnn.MergeAll:  # its layers are then replaced by those of the right sizes
        given = {"pooled_features": 1, "topk_features": 1, **given}
    return cls, given


def layer_spec(layer: Any) -> Spec:
    if not isinstance(layer, nnx.Module):
        return Constant(_function_symbol(layer), hint="activation")
    if isinstance(layer, Rounded):
        kind = None if layer.input_range is None else Symbol(f"F.{type(layer.input_range).__name__}")
        parts = {"layer": layer_spec(_unrounded(layer)), "input_range": Constant(kind, hint="input_range")}
        return Build(Symbol("F.rounded"), parts, {"input_range": None}, positional=2, takes_rngs=False)
    cls, given = _arguments(layer)
    parameters = _parameters(cls)
    arguments: dict[str, Spec] = {}
    for name in sorted(given, key=lambda name: [*parameters, name].index(name)):
        if isinstance(given[name], nnx.Module):
            arguments[name] = layer_spec(given[name])
        else:
            is_image = hasattr(layer, "kernel_size") and name.endswith("_features")
            hint = name.replace("features", "channels") if is_image else {"rate": "dropout_rate"}.get(name, name)
            is_depthwise = name == "feature_group_count" and 1 < given[name] == given["in_features"]
            role = "features" if is_depthwise else _ROLES.get(name, "")
            arguments[name] = Constant(_plain(name, given[name]), role, hint)
    defaults = {
        name: _plain(name, p.default) for name, p in parameters.items() if name in given and p.default is not p.empty
    }
    leading = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    takes_rngs = "rngs" in parameters and not isinstance(layer, fusedops.BatchNorm | fusedops.StaticBatchNorm)
    return Build(Symbol(str(_public_name(cls))), arguments, defaults, len(leading), takes_rngs)


def _unrounded(layer: Any) -> Any:
    if isinstance(layer, Rounded):
        make_float(layer := nnx.clone(layer))
    return layer


def _function_symbol(function: Any) -> Symbol:
    names = (name for name, known in FUNCTIONS.items() if known is function and hasattr(jax.nn, name))
    if (name := next(names, None)) is None:
        raise Unwritable(f"it holds the function {getattr(function, '__name__', function)!r}, whose code is not ours")
    return Symbol(f"jax.nn.{name}")


def _abstract(layer: Any) -> Any:
    cls, given = _arguments(layer)

    def build() -> Any:
        rngs = nnx.Rngs(0)
        plain = {
            name: nnx.Embed(x.num_embeddings, x.features, rngs=rngs) if isinstance(x, nnx.Embed) else x
            for name, x in given.items()
        }
        return cls(**plain, **({"rngs": rngs} if "rngs" in _parameters(cls) else {}))

    return nnx.eval_shape(build)


def corrections(layer: Any, built: Any = None) -> Iterator[tuple[Path, Spec]]:
    """What must be assigned inside a layer once it is built, such as a projection without a bias in attention."""
    layer = _unrounded(layer)
    members = members_of(layer) if isinstance(layer, nnx.Module) else {}
    is_simple = not any(isinstance(x, nnx.Module | layers.Buffer) for x in members.values())
    if is_simple and not isinstance(layer, fusedops.MultiHeadAttention):
        return
    as_built = vars(_abstract(layer) if built is None else built)
    arguments = _arguments(layer)[1] if built is None else {}
    for name, value in members.items():
        old = as_built.get(name)
        if isinstance(value, nnx.RngStream):
            if old is None:
                yield (name,), Code("nnx.data(rngs.dropout.fork())")
        elif isinstance(value, nnx.Variable):
            if type(value) is not type(old) or value.shape != old.shape:
                yield (name,), variable_spec(name, value)
        elif isinstance(value, nnx.List | CellParams):
            yield from (((name, *path), spec) for path, spec in corrections(value, old))
        elif isinstance(value, nnx.Module) and name not in arguments:
            if old is None or layer_spec(value) != layer_spec(old):
                yield (name,), layer_spec(value)
            yield from (((name, *path), spec) for path, spec in corrections(value))
        elif not name.startswith("_") and name not in (*MODE_FLAGS, *_KERNELS, *arguments):
            if value == old or callable(value) or isinstance(value, nnx.Module):
                continue
            yield (name,), Constant(_plain(name, value), hint=name)


def _shape(shape: tuple[int, ...], name: str) -> Spec:
    role, hints = ("shape", ("rows", "columns")) if len(shape) == 2 else ("features", ("size",) * len(shape))
    sizes = tuple(Constant(size, role, f"{name}_{hint}") for size, hint in zip(shape, hints, strict=True))
    return sizes[0] if len(sizes) == 1 else sizes


def variable_spec(name: str, variable: nnx.Variable) -> Spec:
    if (kind := _public_name(type(variable))) is None:
        raise Unwritable(f"its `{name}` is a {type(variable).__name__}")
    value = variable.get_value()
    if not hasattr(value, "shape"):
        if not all(isinstance(leaf, Static | None) for leaf in jax.tree.leaves(value, lambda x: isinstance(x, Static))):
            raise Unwritable(f"its state `{name}` is a list of tensors")
        return Code(f"{kind}(F.as_state(value))", {"value": Constant(get_state(variable))})
    dtype = "" if value.dtype == jnp.float32 and not jax.config.jax_enable_x64 else f", {_dtype_name(value.dtype)}"  # type: ignore[attr-defined]
    parts = {"shape": _shape(value.shape, name)}
    if isinstance(variable, nnx.Param) and value.ndim > 1 and jnp.issubdtype(value.dtype, jnp.floating):
        return Code(f"{kind}(0.02 * rngs.params.normal(shape{dtype}))", parts, is_loose=True)
    array = gather(value)
    if isinstance(variable, nnx.Param | nnx.BatchStat):
        fill = "ones" if array.size and np.mean(array.astype(np.float32)) > 0.5 else "zeros"
        return Code(f"{kind}(jnp.{fill}(shape{dtype}))", parts, is_loose=True)
    if formula := _formula(array, dtype, parts["shape"]):
        return Code(f"{kind}({formula[0]})", formula[1])
    return Code(f"{kind}(jnp.zeros(shape{dtype}))", parts, comment="The weights have the values of this buffer.")


def _dtype_name(dtype: Any) -> str:
    return (
        "int"
        if dtype == jax.dtypes.canonicalize_dtype(int)
        else "bool"
        if dtype == np.bool_
        else f"jnp.{np.dtype(dtype).name}"
    )


def _formula(array: np.ndarray, dtype: str, shape: Spec) -> tuple[str, dict[str, Any]] | None:
    """So that a model which is built without weights has its positions and its rotary frequencies."""
    flat, length = array.ravel(), shape[-1] if isinstance(shape, tuple) and shape else shape
    if not flat.any() or (flat == 1).all():
        return f"jnp.{'ones' if flat.any() else 'zeros'}(shape{dtype})", {"shape": shape}
    is_row = array.ndim in (1, 2) and flat.size == array.shape[-1]
    if is_row and dtype == ", int" and (flat == np.arange(flat.size)).all():
        return "jnp.arange(length)" + "[None]" * (array.ndim - 1), {"length": length}
    if array.ndim == 1 and array.dtype == np.float32 and flat.size > 1 and 0 < flat[1] < flat[0] == 1:
        base = float(f"{np.float64(flat[-1]) ** (flat.size / (1 - flat.size)):.4g}") if flat[-1] > 0 else 1.0
        if np.allclose(flat, base ** -(np.arange(flat.size) / flat.size), rtol=1e-5, atol=0):
            return "1 / base ** (jnp.arange(length) / length)", {"base": Constant(base, hint="base"), "length": length}
    if flat.size <= _MOST_WRITTEN and array.dtype.kind in "biuf":
        return f"jnp.array(values{dtype})", {"values": Constant(_nested(array), hint="values")}
    return None


def _nested(array: np.ndarray) -> Any:
    if array.ndim:
        return tuple(map(_nested, array))
    return float(str(array)) if array.dtype.kind == "f" else array.item()
