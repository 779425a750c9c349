"""Pairs a module's slots with a checkpoint's tensors, and changes neither."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.formats.checkpoint import Checkpoint, Framework
from converters.layouts import module_slots, reparametrized, walk
from converters.layouts.slots import Slot
from converters.weights.naming import Naming, Rename
from converters.weights.report import LoadReport
from fusedops import MultiHeadAttention


@dataclasses.dataclass
class Match:
    """What loading would do."""

    report: LoadReport
    values: dict[int, tuple[nnx.Variable, np.ndarray]] = dataclasses.field(default_factory=dict)
    """Each Variable and its new value, by the Variable's id."""
    new_biases: list[tuple[nnx.Linear, nnx.Param]] = dataclasses.field(default_factory=list)


def match(
    module: nnx.Module, checkpoint: Checkpoint, framework: Framework, prefix: str | None, rename: Rename | None
) -> Match:
    slots = module_slots(module, framework)
    wanted = {
        part for slot in slots for name in slot.names for group in reparametrized.spellings(name) for part in group
    }
    naming = Naming(wanted, rename)
    available = {dropped: checkpoint[kept] for dropped, kept in checkpoint.aliases.items() if kept in checkpoint}
    available |= checkpoint
    prefix = naming.find_prefix(available, prefix)
    tensors = {name: available[source] for name, source in naming.translate(available, prefix).items()}

    result = Match(LoadReport(framework, prefix))
    report = result.report
    slots += _old_attention_biases(module, tensors, result)
    used: set[str] = set()
    absent = [slot for slot in slots if not _fill(slot, tensors, used, result)]
    # A tied Variable needs only one of its names.
    needed = [slot for slot in absent if not slot.optional and any(id(v) not in result.values for v in slot.variables)]
    report.missing = [slot.name for slot in needed]
    report.unused = _unused(tensors, used, report)

    if report.missing and (better := naming.better_prefixes(available, len(tensors.keys() & wanted))):
        report.notes.append(f"More names would match with {' or '.join(f'prefix={p!r}' for p in better[:5])}.")
    if inner := _fitting_children(report.missing, report.unused):
        report.notes.append(f"The source would fit a part of the module: load it into `module.{inner}`.")
    return result


def _fill(slot: Slot, tensors: Mapping[str, np.ndarray], used: set[str], result: Match) -> bool:
    """Records what `slot` gets, or why that does not fit. Returns whether the source has it at all."""
    candidates = (reparametrized.effective(name, tensors, slot.output_axis) for name in slot.names)
    found = [candidate for candidate in candidates if candidate is not None]
    used.update(part for _, parts in found for part in parts)
    if not found or not slot.variables:
        return bool(found)
    tensor, parts = found[0]
    name = parts[0] if len(parts) == 1 else slot.name
    if tensor.shape != slot.shape:
        result.report.misshapen[name] = f"the module needs {slot.shape}, the source has {tensor.shape}"
        return True
    values = slot.unpack(tensor)
    if reason := next(filter(None, (_objection(variable, value, result) for variable, value in values)), None):
        result.report.misshapen[name] = reason
    else:
        result.values |= {id(variable): (variable, value) for variable, value in values}
        result.report.loaded += parts
    return True


def _objection(variable: nnx.Variable, value: np.ndarray, result: Match) -> str | None:
    """Why `value`, of the right shape, cannot go into `variable`."""
    if id(variable) in result.values and not _equal(result.values[id(variable)][1], value):
        return "the module ties it to another tensor, which has other values in the source"
    dtype = jnp.result_type(variable.get_value())
    if jnp.issubdtype(dtype, jnp.floating) and not jnp.issubdtype(value.dtype, jnp.floating):
        if isinstance(variable, nnx.Param) or np.iscomplexobj(value):  # integer weights are quantised, and need scales
            return f"the module needs {dtype}, the source has {value.dtype}"
    elif value.dtype != dtype:
        with np.errstate(all="ignore"):
            cast = value.astype(dtype)
            kept = np.isfinite(cast) == np.isfinite(value) if jnp.issubdtype(dtype, jnp.inexact) else cast == value
        if not kept.all():
            return f"the source has {value.dtype} values that do not fit in the module's {dtype}"
    return None


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _unused(tensors: Mapping[str, np.ndarray], used: set[str], report: LoadReport) -> list[str]:
    """The tensors that went nowhere. The second name of a tied weight, which the module holds once, is not one."""

    def fingerprint(tensor: np.ndarray) -> tuple:
        # Equal vectors, such as two fresh biases, prove no tie: they must be the same memory.
        return tensor.shape, tensor.dtype, tensor.flat[:16].tobytes() if tensor.ndim > 1 else tensor.ctypes.data

    loaded = collections.defaultdict(list)
    for name in report.loaded:
        loaded[fingerprint(tensors[name])].append(name)
    unused = []
    for name, tensor in tensors.items():
        if name in used:
            continue
        if twin := next((other for other in loaded[fingerprint(tensor)] if _equal(tensors[other], tensor)), None):
            report.notes.append(f"{name} was taken to be tied to {twin}, which it equals.")
        else:
            unused.append(name)
    return unused


def _old_attention_biases(module: nnx.Module, tensors: Mapping[str, np.ndarray], result: Match) -> Iterable[Slot]:
    """Old versions of PyTorch gave attention an output bias even with `bias=False`."""
    for prefix, layer in walk(module):
        if not isinstance(layer, MultiHeadAttention) or f"{prefix}out_proj.bias" not in tensors:
            continue
        if tensors.keys() & {f"{prefix}in_proj_bias", f"{prefix}q_proj.bias"}:
            continue
        if layer.out_proj.bias is None:
            bias = nnx.Param(jnp.zeros(layer.embed_dim, layer.out_proj.param_dtype))
            result.new_biases.append((layer.out_proj, bias))
            yield Slot(f"{prefix}out_proj.bias", (bias,))
        elif layer.q_proj.bias is not None:
            result.report.notes.append(
                f"The source has {prefix}out_proj.bias and no input bias. Build that layer with use_bias=False: "
                "it then keeps the output bias alone."
            )


def _fitting_children(missing: list[str], unused: list[str]) -> str | None:
    """The path in the module below which the missing names are exactly unused ones, if there is one."""
    spare = set(unused)
    owners = collections.Counter(
        name[:end] for name in missing for end, char in enumerate(name) if char == "." and name[end + 1 :] in spare
    )
    return next((owner for owner, count in owners.most_common(1) if 2 * count > len(spare)), None)
