"""Pairs a module's slots with a checkpoint's tensors, and changes neither."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.frameworks import Framework
from converters.common.trees import walk
from converters.formats.checkpoint import Checkpoint
from converters.graph.provenance import LoadRecord, TensorSpec, UnusedTensor
from converters.layouts import module_slots
from converters.layouts.reparametrized import Effective, effective, spellings
from converters.layouts.slots import Slot
from converters.loading.weights.naming import Naming, Rename
from converters.loading.weights.report import LoadReport
from converters.model.entries import unused_in_conversion
from fusedops import MultiHeadAttention


@dataclasses.dataclass
class Match:
    """What loading would do."""

    report: LoadReport
    values: dict[int, tuple[nnx.Variable, np.ndarray]] = dataclasses.field(default_factory=dict)
    """Each Variable and its new value, by the Variable's id."""
    new_biases: list[tuple[nnx.Linear, nnx.Param]] = dataclasses.field(default_factory=list)
    filled: list[tuple[str, Effective]] = dataclasses.field(default_factory=list)
    """The name of each slot that gets a value, with each form in which the source has that."""
    tensors: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """All that lie under the prefix, by the source's names."""
    source_names: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each of the module's names."""
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each name that went nowhere because it is a second one, the first."""
    kept_aside: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """New values for the tensors that a converted model keeps only for its exports."""

    def record(self) -> LoadRecord:
        """What `export_weights` needs. A tensor that did not fit is left out, as the module has its own."""

        def specs(parts: Iterable[str]) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec.of(name, self.tensors[name]) for name in map(self.source_names.__getitem__, parts))

        slots = [(slot, found.form, specs(found.parts)) for slot, found in self.filled]
        owners = {found.parts: slot for slot, found in self.filled}
        slots += [(owners[first,], "plain", specs([name])) for name, first in self.ties.items() if (first,) in owners]
        placed = {spec.name for *_, parts in slots for spec in parts}
        placed |= {self.source_names.get(name, name) for name in (*self.report.misshapen, *self.kept_aside)}
        unused = (UnusedTensor.of(name, tensor) for name, tensor in self.tensors.items() if name not in placed)
        return LoadRecord(self.report.framework, tuple(slots), tuple(unused))


def match(
    module: nnx.Module, checkpoint: Checkpoint, framework: Framework, prefix: str | None, rename: Rename | None
) -> Match:
    slots = module_slots(module, framework)
    wanted = {part for slot in slots for name in slot.names for group in spellings(name).values() for part in group}
    naming = Naming(wanted, rename)
    available = {dropped: checkpoint[kept] for dropped, kept in checkpoint.aliases.items() if kept in checkpoint}
    available |= checkpoint
    prefix = naming.find_prefix(available, prefix)
    translated, below = naming.translate(available, prefix), naming.below(available, prefix)
    tensors = {name: available[source] for name, source in translated.items()}

    result = Match(LoadReport(framework, prefix), tensors={name: available[source] for source, name in below.items()})
    result.source_names = {name: below[source] for name, source in translated.items()}
    report = result.report
    slots += _old_attention_biases(module, tensors, result)
    result.kept_aside = {name: tensors[name] for name, _ in unused_in_conversion(module) if name in tensors}
    used = set(result.kept_aside)
    absent = [slot for slot in slots if not _fill(slot, tensors, used, result)]
    # A tied Variable needs only one of its names.
    needed = [slot for slot in absent if not slot.optional and any(id(v) not in result.values for v in slot.variables)]
    report.missing = [slot.name for slot in needed]
    report.unused = _unused(tensors, used, result)

    if report.missing and (better := naming.better_prefixes(available, len(tensors.keys() & wanted))):
        report.notes.append(f"More names would match with {' or '.join(f'prefix={p!r}' for p in better[:5])}.")
    if inner := _fitting_children(report.missing, report.unused):
        report.notes.append(f"The source would fit a part of the module: load it into `module.{inner}`.")
    return result


def _fill(slot: Slot, tensors: Mapping[str, np.ndarray], used: set[str], result: Match) -> bool:
    """Records what `slot` gets, or why that does not fit. Returns whether the source has it at all."""
    candidates = (effective(name, tensors, slot.output_axis) for name in slot.names)
    found = [candidate for candidate in candidates if candidate is not None]
    used.update(part for each in found for part in each.parts)
    if not found or not slot.variables:
        return bool(found)
    tensor, _, parts = found[0]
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
        result.filled += [(slot.name, each) for each in found if each.value.shape == slot.shape]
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


def _unused(tensors: Mapping[str, np.ndarray], used: set[str], result: Match) -> list[str]:
    """The tensors that went nowhere. The second name of a tied weight, which the module holds once, is not one."""

    def fingerprint(tensor: np.ndarray) -> tuple:
        # Equal vectors, such as two fresh biases, prove no tie: they must be the same memory.
        return tensor.shape, tensor.dtype, tensor.flat[:16].tobytes() if tensor.ndim > 1 else tensor.ctypes.data

    loaded, report = collections.defaultdict(list), result.report
    for name in report.loaded:
        loaded[fingerprint(tensors[name])].append(name)
    unused = []
    for name, tensor in tensors.items():
        if name in used:
            continue
        if twin := next((other for other in loaded[fingerprint(tensor)] if _equal(tensors[other], tensor)), None):
            result.ties[name] = twin
            report.notes.append(f"{name} equals {twin}, so the two were assumed to be tied.")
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
