"""The CPU kernels that are written in C++. `src/` has their source, and each class here calls one of them."""

from fusedops.kernels.native.attention import Attention
from fusedops.kernels.native.convolution import MOST_AXES, Convolution, MaxPool, TransposedConvolution
from fusedops.kernels.native.experts import GroupedProduct
from fusedops.kernels.native.kernel import Kernel, applies, resolve_precision
from fusedops.kernels.native.linear import Linear
from fusedops.kernels.native.matching import Matching
from fusedops.kernels.native.normalization import BatchNorm, LayerNorm, StaticBatchNorm
from fusedops.kernels.native.primitives import run
from fusedops.kernels.native.recurrence import Recurrence

__all__ = [
    "MOST_AXES",
    "Attention",
    "BatchNorm",
    "Convolution",
    "GroupedProduct",
    "Kernel",
    "LayerNorm",
    "Linear",
    "Matching",
    "MaxPool",
    "Recurrence",
    "StaticBatchNorm",
    "TransposedConvolution",
    "applies",
    "resolve_precision",
    "run",
]
