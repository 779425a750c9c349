"""Records `torch.autograd.grad`, `torch.vmap` and the transforms of `torch.func` as markers.

A transformed function runs once, as any other code does, so the modules that it calls stay calls. For `vmap` it runs on
the first row. A marker then names its inputs and outputs. `model/runtime/derivatives.py` does the rest.

PyTorch builds `jacrev`, `jacfwd` and `hessian` from the functions that are replaced here.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.eager_transforms
from torch.utils import _pytree as pytree

from converters.frontends.patching import patched
from converters.frontends.torch.live import operators
from converters.frontends.torch.live.functions import conjugated
from converters.frontends.torch.live.identities import by_first_names, counted_as, following_names, start_anew
from converters.frontends.torch.live.inputs import Example, tensors_of

Argnums = int | tuple[int, ...] | None


class NeedsGradients(Exception):
    """The model differentiates by a tensor that requires no gradient. Its callers may be meant to set that flag."""


def requiring_gradients(example: Example) -> Example | None:
    """With that flag on each float input. None if all have it already."""
    if all(x.requires_grad or not x.is_floating_point() for x in tensors_of(example.by_name)):
        return None
    return example.map(lambda x: x.clone().requires_grad_(x.is_floating_point()))


def has_derivatives(program: Any) -> bool:
    return any(node.target is operators.vjp for node in program.graph.nodes)


def record_autograd(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The result of this call of PyTorch, or `NotImplemented` to let it run."""
    if func is torch.autograd.grad:
        return _autograd_grad(*args, **kwargs)
    if func is torch.Tensor.backward or func is torch.autograd.backward:
        raise NotImplementedError("`backward` cannot be converted; use `torch.autograd.grad` instead")
    if func in (torch.nn.functional.dropout, torch.dropout) and args and _drops_nothing(*args, **kwargs):
        return counted_as(args[0], func(*args, **kwargs))  # PyTorch returns its input, and the exporter a copy
    is_flag = func is torch.Tensor.requires_grad_ or func == torch.Tensor.requires_grad.__set__
    if is_flag and all((*args[1:], *kwargs.values())) and not args[0].requires_grad:
        start_anew(args[0])
        operators.requires_grad(args[0])
    return NotImplemented


def _drops_nothing(x: Any, p: float, train: bool = True, training: bool = True, inplace: bool = False) -> bool:
    return not (p and train and training)


def _pull_back(outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[torch.Tensor]:
    cotangents = list(map(conjugated, cotangents))
    with by_first_names(inputs):
        gradients = operators.vjp(list(outputs), list(inputs), cotangents)
    return list(map(conjugated, gradients))


def _autograd_grad(
    outputs: tuple, inputs: tuple, grad_outputs: Any = None, create_graph: bool = False, is_grads_batched: bool = False,
    **_others: Any,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    """An input that no output depends on gets zeros, where `allow_unused` would give None."""
    if not all(x.requires_grad for x in inputs):
        raise NeedsGradients("it takes a derivative for a tensor that does not require a gradient")
    given = grad_outputs if isinstance(grad_outputs, Sequence) else [grad_outputs] * len(outputs)
    cotangents = [torch.ones_like(y) if c is None else c for y, c in zip(outputs, given, strict=True)]
    pull_back = functools.partial(_pull_back, outputs, inputs)
    gradients = (torch.vmap(pull_back) if is_grads_batched else pull_back)(cotangents)
    return tuple(gradient if create_graph else gradient.detach() for gradient in gradients)


def _with_variables(args: Sequence[Any], argnums: Argnums) -> tuple[list[Any], Any]:
    """`args` with a variable for each tensor in those that `argnums` chooses, and those in their own nest."""
    places = range(len(args)) if argnums is None else pytree.tree_leaves(argnums)
    args, variables = list(args), [pytree.tree_map(operators.variable, args[place]) for place in places]
    for place, nest in zip(places, variables, strict=True):
        args[place] = pytree.tree_map(torch.clone, nest)  # the function may write to them, or give them new names
    return args, variables[0] if isinstance(argnums, int) else tuple(variables)


def _with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """A transform works under `no_grad` too. That only keeps the gradient from its results."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return function(*args, **kwargs)
        with torch.enable_grad():
            results = function(*args, **kwargs)
        return pytree.tree_map_only(torch.Tensor, lambda y: y.detach(), results)

    return run


@_with_gradients
def _vjp(func: Callable[..., Any], *primals: Any, argnums: Argnums = None, has_aux: bool = False) -> tuple:
    args, variables = _with_variables(primals, argnums)
    outputs, *aux = func(*args) if has_aux else [func(*args)]
    inputs, nesting = pytree.tree_flatten(variables)

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        gradients = _pull_back(pytree.tree_leaves(outputs), inputs, pytree.tree_leaves(cotangents))
        has_graph = torch.is_grad_enabled() if create_graph is None else create_graph
        return pytree.tree_unflatten([gradient if has_graph else gradient.detach() for gradient in gradients], nesting)

    # The caller gets copies, which it may write to.
    return pytree.tree_map(torch.clone, outputs), pull_back, *aux


@_with_gradients
def _grad_and_value(func: Callable[..., Any], argnums: Argnums, has_aux: bool, args: tuple, kwargs: dict) -> tuple:
    value, pull_back, *aux = _vjp(functools.partial(func, **kwargs), *args, argnums=argnums, has_aux=has_aux)
    return pull_back(torch.ones_like(value)), (value, *aux) if has_aux else value


def _refuse_no_grad(_: Any) -> None:
    """PyTorch lets the tangents pass through it, and ours would stop."""
    raise NotImplementedError("`no_grad` inside `jvp` or `jacfwd` cannot be converted; use `detach`, or take it out")


@_with_gradients
def _jvp(
    func: Callable[..., Any], primals: tuple, tangents: Any, argnums: Argnums, *, strict: bool = False, has_aux: bool
) -> tuple:
    args, variables = _with_variables(primals, argnums)
    with patched(torch, "no_grad.__enter__", _refuse_no_grad):
        outputs, *aux = func(*args) if has_aux else [func(*args)]
    leaves, nesting = pytree.tree_flatten(outputs)
    results = operators.jvp(leaves, pytree.tree_leaves(variables), pytree.tree_leaves(tangents))
    return outputs, pytree.tree_unflatten(results, nesting), *aux


def _vmap(
    func: Callable[..., Any], _size: Any, in_dims: list[int | None], leaves: list[Any], in_nesting: Any, out_dims: Any,
    randomness: str, **kwargs: Any,
) -> Any:  # fmt: skip
    if randomness == "different":
        raise NotImplementedError(
            "`vmap` with `randomness='different'` cannot be converted; draw the numbers outside it"
        )
    batches = {place: leaves[place].movedim(dim, 0) for place, dim in enumerate(in_dims) if dim is not None}
    rows = {place: operators.variable(batch[0]) for place, batch in batches.items()}
    args = pytree.tree_unflatten(
        [rows[at].clone() if at in rows else leaf for at, leaf in enumerate(leaves)], in_nesting
    )
    outputs, nesting = pytree.tree_flatten(func(*args, **kwargs))

    dims = pytree._broadcast_to_and_flatten(out_dims, nesting) or pytree.tree_leaves(out_dims)
    mapped = [y for y, dim in zip(outputs, dims, strict=True) if dim is not None]
    results = iter(operators.vmap(mapped, list(rows.values()), list(batches.values())))
    outputs = [y if dim is None else next(results).movedim(0, dim) for y, dim in zip(outputs, dims, strict=True)]
    return pytree.tree_unflatten(outputs, nesting)


@contextlib.contextmanager
def recording_transforms() -> Iterator[None]:
    """Replaces what the public functions call, since a model may have bound those to names of its own long ago."""
    thread = threading.get_ident()

    def in_this_thread(own: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (own if threading.get_ident() == thread else original)(*args, **kwargs)

    replacements: dict[tuple[str, str], Callable[..., Any]] = {
        ("vmap", "_flat_vmap"): _vmap,
        ("vmap", "lazy_load_decompositions"): lambda: None,
        ("eager_transforms", "_vjp_with_argnums"): _vjp,
        ("eager_transforms", "_jvp_with_argnums"): _jvp,
        ("eager_transforms", "grad_and_value_impl"): _grad_and_value,
    }
    with contextlib.ExitStack() as patches, following_names():
        for (file, name), own in replacements.items():
            original = getattr(getattr(torch._functorch, file, None), name, own)
            patches.enter_context(patched(torch, f"_functorch.{file}.{name}", in_this_thread(own, original)))
        yield


def run_marker(interpreter: Any, node: torch.fx.Node) -> Any:
    """What a marker computes when an export is checked against its module. `NotImplemented` for any other node."""
    if node.target not in (operators.requires_grad, operators.variable, operators.vjp, operators.jvp, operators.vmap):
        return NotImplemented
    args, _ = interpreter.fetch_args_kwargs_from_env(node)
    if node.target is operators.requires_grad:
        return args[0].requires_grad_()
    if node.target is operators.variable:
        return _as_variable(args[0])
    outputs, inputs, given = args
    if node.target is operators.vjp:
        return list(map(conjugated, _gradients(outputs, inputs, list(map(conjugated, given)))))
    if node.target is operators.jvp:  # the gradient of a `vjp` for its cotangents
        cotangents = [torch.zeros_like(y, requires_grad=True) for y in outputs]
        return _gradients(_gradients(outputs, inputs, cotangents), cotangents, given)

    outer, rows = interpreter.env, []
    variables: Any = node.args[1]
    for row in zip(*given, strict=True):
        interpreter.env = outer | dict(zip(variables, map(_as_variable, row), strict=True))
        step = variables[-1]
        while (step := step.next) is not node:
            interpreter.env[step] = interpreter.run_node(step)
        rows.append(interpreter.fetch_args_kwargs_from_env(node)[0][0])
    interpreter.env = outer
    return list(map(torch.stack, zip(*rows, strict=True)))


def _as_variable(x: torch.Tensor) -> torch.Tensor:
    return x.clone().requires_grad_(x.is_floating_point() or x.is_complex())


def _gradients(outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[torch.Tensor]:
    pairs = [(y, cotangent) for y, cotangent in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, inputs))
    outputs, cotangents = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, materialize_grads=True))
