"""Finds the values that a module has computed from its weights and kept, so that an export computes them again.

The exporter would take them for constants, which ignore training. A tensor does not say where it came from, so each
attribute that holds one is emptied for a trial. It is a cache if the module then fills it again from its weights alone.
"""

import collections
import contextlib
import copy
import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from converters.common.errors import ConversionError, printable
from converters.frontends.observing import is_computed_weight
from converters.frontends.torch.live.inputs import Example, tensors_of
from converters.frontends.torch.live.observer import MODULE_TABLES
from converters.frontends.torch.live.trials import is_close, memory_of, own_classes, plain_tables, restoring, trial
from converters.frontends.torch.shared import is_standard_class

_ADVICE = "Compute it in `forward` at each call, or register a detached copy as a buffer if it is meant to stay fixed."


class Cache(NamedTuple):
    """An attribute that may be a cache, with one way to make its module compute it again."""

    path: str
    module: Any
    table: dict[str, Any]
    """The buffers of `module`, or one of its `plain_tables`."""
    name: str
    reset: Callable[["Cache"], None]


def _set_to_none(cache: Cache) -> None:
    cache.table[cache.name] = None


def _delete(cache: Cache) -> None:
    cache.table.pop(cache.name, None)  # modules may share a table


def _clear(cache: Cache) -> None:
    cache.table[cache.name] = copy.copy(cache.table[cache.name])
    cache.table[cache.name].clear()


def _set_items_to_none(cache: Cache) -> None:
    cache.table[cache.name] = pytree.tree_map_only(torch.Tensor, lambda _: None, cache.table[cache.name])


def _negate(cache: Cache) -> None:
    """For a flag that says whether the cache is filled."""
    cache.table[cache.name] = not cache.table[cache.name]


def _set_to_zero(cache: Cache) -> None:
    cache.table[cache.name] = 0


def _call_eval_again(cache: Cache) -> None:
    """For a module that fills its cache in `eval()`."""
    module, forward = cache.module, cache.module.forward

    def refilling(*args: Any, **kwargs: Any) -> Any:
        module.eval()
        return forward(*args, **kwargs)

    if cache.path:  # the work belongs to that module's own call
        refilling.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        module.forward = refilling
    else:
        module.eval()


@contextlib.contextmanager
def emptied(caches: Sequence[Cache]) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        for cache in caches:
            cleanup.enter_context(restoring(cache.table))
            cleanup.enter_context(restoring(vars(cache.module)))
            cache.reset(cache)
        yield


def _tables_of(module: Any) -> list[dict[str, Any]]:
    """PyTorch's own layers keep no cache in their buffers."""
    is_standard = is_standard_class(f"{type(module).__module__}.")
    return plain_tables(module) if is_standard else [*plain_tables(module), module._buffers]


def _held_by(module: Any) -> Iterator[tuple[dict[str, Any], str, list[torch.Tensor]]]:
    """Each attribute with floating-point tensors that are not weights."""
    for table in _tables_of(module):
        for name, value in table.items():
            if name in MODULE_TABLES or is_computed_weight(module, str(name)):
                continue
            tensors = [x for x in tensors_of(value) if not isinstance(x, torch.nn.Parameter)]
            if floats := [x for x in tensors if x.is_floating_point() or x.is_complex()]:
                yield table, name, floats


@functools.lru_cache(maxsize=256)
def _assigned_by(kind: type) -> set[str]:
    """The attributes that the methods of a class assign, apart from its constructor."""
    methods = (inspect.unwrap(x) for name, x in vars(kind).items() if inspect.isfunction(x) and name != "__init__")
    steps = (step for method in filter(inspect.isfunction, methods) for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _candidates(path: str, module: Any) -> Iterator[Cache]:
    held = [] if isinstance(module, torch.jit.ScriptModule) else list(_held_by(module))
    if not held:
        return
    for table, name, _ in held:
        is_container = isinstance(table[name], dict | list | collections.deque)
        resets = (_clear, _set_items_to_none, _set_to_none, _delete) if is_container else (_set_to_none, _delete)
        yield from (Cache(path, module, table, name, reset) for reset in resets)
    for table in {id(table): table for table in (vars(module), *(table for table, _, _ in held))}.values():
        flags = [name for name, value in table.items() if isinstance(value, bool) and name not in MODULE_TABLES]
        yield from (Cache(path, module, table, name, _negate) for name in flags)
    # Code may also tell a full cache by the length or the device that it was filled for.
    keys = set().union(*map(_assigned_by, own_classes(module))) - {name for _, name, _ in held}
    for name in sorted(keys - MODULE_TABLES):
        if isinstance(vars(module).get(name), int | str | tuple | torch.device | torch.dtype):
            yield from (Cache(path, module, vars(module), name, reset) for reset in (_set_to_none, _set_to_zero))
    has_own_modes = (type(module).train, type(module).eval) != (torch.nn.Module.train, torch.nn.Module.eval)
    if has_own_modes and not any(inner.training for inner in module.modules()):
        yield Cache(path, module, module._buffers, "eval", _call_eval_again)


@functools.cache
def _most_read(function: str) -> int | None:
    """How many of its tensors the function with this name reads the values of. None is all."""
    if re.fullmatch(r"to|(type|view|expand|reshape)_as", function):
        return 1
    return 0 if re.fullmatch(r"new_\w+|\w+_like", function) else None


class _Origins(TorchFunctionMode):
    """Follows whether each tensor's values come from the weights, from the inputs, or from both."""

    def __init__(self, weights: Any, inputs: Any) -> None:
        super().__init__()
        self._origins = {memory_of(x): {"weights"} for x in weights} | {memory_of(x): {"inputs"} for x in inputs}

    def is_from_weights_alone(self, tensor: torch.Tensor) -> bool:
        return self._origins.get(memory_of(tensor)) == {"weights"}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        origins = set[str]()
        for tensor in tensors_of((args, kwargs))[: _most_read(name)]:
            origins.update(self._origins.get(memory_of(tensor), ()))
        result = func(*args, **kwargs or {})
        for written in tensors_of(args[0] if name in ("__setitem__", "__set__") else result):
            self._origins[memory_of(written)] = origins
        return result


def _filled(
    model: Any, example: Example, modules: Sequence[Any], caches: Sequence[Cache]
) -> dict[tuple[Any, str], list[torch.Tensor]]:
    """What each attribute of `modules` gets from the weights, in a call that starts with `caches` emptied."""
    inputs = example.map(torch.clone)
    with trial(model), contextlib.ExitStack() as cleanup:
        origins = _Origins(model.parameters(), tensors_of(inputs.by_name))
        try:
            with origins:
                cleanup.enter_context(emptied(caches))
                model(*inputs.args, **inputs.kwargs)
        except Exception:  # the module cannot do without it
            return {}
        held = {(module, name): tensors for module in modules for _, name, tensors in _held_by(module)}
        new = {key: list(filter(origins.is_from_weights_alone, tensors)) for key, tensors in held.items()}
        return {key: tensors for key, tensors in new.items() if tensors}


def find_caches(model: Any, example: Example) -> list[Cache]:
    """For the modes that the modules are in."""
    # Equal layers are tried together, so the number of trials does not grow with the depth.
    groups = collections.defaultdict[tuple, list[Cache]](list)
    for path, module in model.named_modules():
        for cache in _candidates(path, module):
            groups[type(module), cache.name, cache.reset].append(cache)

    found: list[Cache] = []
    for group in groups.values():
        modules = [cache.module for cache in group]
        if not (filled := _filled(model, example, modules, group)):
            continue
        filled_anyway = _filled(model, example, modules, [cache for cache in found if cache.module in modules])
        refilled = {key: tensors for key, tensors in filled.items() if key not in filled_anyway}
        for cache in group:
            own = {name: tensors for (module, name), tensors in refilled.items() if module is cache.module}
            for name, tensors in own.items():
                _check_is_current(cache, name, tensors)
            if own:
                found.append(cache)
    return found


def _check_is_current(cache: Cache, name: str, refilled: list[torch.Tensor]) -> None:
    """A value that the weights no longer give, or a plain copy of a weight, may be a snapshot that is meant to stay."""
    kept = [x for _, other, tensors in _held_by(cache.module) if other == name for x in tensors]
    is_current = all(any(is_close(old, new) for old in kept) for new in refilled)
    is_copy = any(x.shape == w.shape and x.any() and x.equal(w) for x in kept for w in cache.module.parameters())
    if is_copy or not is_current:
        place = f"{cache.path}.{name}".lstrip(".")
        problem = "a copy of a weight" if is_copy else "a value from weights that have changed since"
        raise ConversionError(
            printable(f"An earlier call has cached {problem} in `{place}`, which would not follow training. {_ADVICE}")
        )


def check_constants(model: Any, program: Any) -> None:
    """Refuses a constant that comes from a weight, and that `find_caches` found no way to compute again."""
    weights = {memory_of(weight): name for name, weight in model.named_parameters() if weight.requires_grad}
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name not in names or not node.users:
            continue
        constant = program.constants[names[node.name]]
        memories = (memory_of(x) for x in (constant, *_leaves_behind(constant)) if x.numel())
        if weight := next((weights[memory] for memory in memories if memory in weights), None):
            place = "" if "lifted_tensor" in names[node.name] else f" in `{names[node.name]}`"
            problem = f"The model uses a tensor that was made from the weight `{weight}` and cached{place}"
            raise ConversionError(printable(f"{problem}, so it would not follow training. {_ADVICE}"))


def _leaves_behind(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors to which its gradient would flow."""
    pending, seen = [tensor.grad_fn], {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if hasattr(step, "variable"):
                yield step.variable
