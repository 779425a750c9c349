"""`load_model(implementation=...)`: gives one back end to all the layers that have it."""

from typing import Any

from flax import nnx

from converters.model.interface import set_back_end
from converters.model.module import Model
from fusedops import GRU, MultiHeadAttention
from fusedops.checks import check_choice, check_requirements
from fusedops.kernels import attention, backends, scan
from fusedops.kernels.convolution import convolve
from fusedops.kernels.linear import linear_dot_general
from fusedops.kernels.native.kernel import machine_requirements
from fusedops.mmdnn.layer import Layer
from fusedops.recurrent import Recurrent


def check_implementation(implementation: str | None) -> None:
    check_choice("implementation", implementation, backends.IMPLEMENTATIONS)
    if implementation == "native":
        check_requirements(implementation, machine_requirements())


def set_implementation(model: Model, implementation: Any) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Model):
            set_back_end(module, implementation)
        elif isinstance(module, MultiHeadAttention | Recurrent | Layer):
            module.implementation = implementation if implementation in _back_ends_of(module) else None
        elif isinstance(module, nnx.Linear):
            module.dot_general = _pinned(module.dot_general, implementation)
        elif isinstance(module, nnx.Conv):
            module.conv_general_dilated = _pinned(module.conv_general_dilated, implementation)


def _back_ends_of(layer: MultiHeadAttention | Recurrent | Layer) -> tuple[str | None, ...]:
    if isinstance(layer, MultiHeadAttention):
        return attention.IMPLEMENTATIONS
    if isinstance(layer, Layer):
        return backends.FOR_ANY_KERNEL
    has_second_product = layer.proj_size or (isinstance(layer, GRU) and not layer.reset_after)
    return scan.FOR_ANY_CELL if has_second_product else scan.IMPLEMENTATIONS


def _pinned(function: Any, implementation: str) -> Any:
    """So that a stock layer keeps the back end when it is called alone. A function that is not ours stays as it is."""
    if isinstance(function, backends.Pinned):
        function = function.function
    return backends.Pinned(function, implementation) if function in (convolve, linear_dot_general) else function
