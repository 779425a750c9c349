"""Runs an exported program and its module on the same inputs, weights and random numbers, and compares them."""

import functools
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from converters.frontends.torch.live.caches import Cache, emptied
from converters.frontends.torch.live.inputs import Example, device_of
from converters.frontends.torch.live.repeats import Interpreter
from converters.frontends.torch.live.trials import is_close, trial

_LARGE = 2**12


def noise(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return (0.1 + 0.4 * torch.rand(like.shape, generator=generator, device="cpu")).to(like)


def _without_zeros(generator: torch.Generator, tensor: torch.Tensor) -> torch.Tensor:
    """A weight that starts at zero would hide the branch that it scales, until the model is trained."""
    if not tensor.is_floating_point():
        return tensor
    # The last item of a large weight nearly always saves reading the rest.
    if tensor.numel() > _LARGE and tensor.layout == torch.strided and tensor[(-1,) * tensor.ndim]:
        return tensor
    return tensor if tensor.any() else noise(tensor, generator)


class _SameDraws(TorchFunctionMode):
    """Seeds each operator anew, so that it draws the same numbers in the program as in the module."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        is_cuda = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self._generator.manual_seed(0)
        return func(*args, **kwargs or {})


def _run_program(module: Any, program: Any, inputs: Example) -> Any:
    """Runs the graph itself, on the tensors that `module` holds now."""
    given = iter(pytree.tree_leaves((inputs.args, inputs.kwargs)))
    stored = pytree.tree_map_only(torch.Tensor, torch.clone, program.constants)
    stored.update(module.named_parameters(remove_duplicate=False))
    stored.update(module.named_buffers(remove_duplicate=False))
    specs = program.graph_signature.input_specs
    operands = [next(given) if spec.kind == InputKind.USER_INPUT else stored[spec.target] for spec in specs]
    return Interpreter(program.graph_module, stored).run(*operands)


def gives_the_same(module: Any, program: Any, example: Example, caches: list[Cache], calls: int = 1) -> bool:
    """Whether the program has the module's results and buffers after some `calls`. The module's errors get out."""

    def run_module(inputs: Example) -> Any:
        with emptied(caches):
            return module(*inputs.args, **inputs.kwargs)

    def results(run: Any) -> list[torch.Tensor]:
        change = functools.partial(_without_zeros, torch.Generator().manual_seed(2))
        with trial(module, change), _SameDraws(device_of(module)):
            for _ in range(calls):
                returned = pytree.tree_leaves(run(example.map(torch.clone)))
            numbers = [y for y in returned if isinstance(y, torch.Tensor | int | float)]
            return [torch.as_tensor(y).detach() for y in (*numbers, *module.buffers())]

    expected = results(run_module)
    try:
        actual = results(functools.partial(_run_program, module, program))
    except Exception:
        return False
    return len(expected) == len(actual) and all(map(is_close, expected, actual))
