"""The layers of converted models that Flax does not have. The source from `flax_source` imports them from here."""

from converters.layers.containers import ModuleList, Sequential, TiedModule
from converters.layers.fluid import FluidGRU, FluidLSTM
from converters.layers.stock import Buffer, Embed, Identity, PaddedConv, TiedLinear
from converters.layers.wrappers import weight_of
from fusedops.layers import ConvTranspose, Dropout, LayerNorm, RMSNorm

__all__ = [
    "Buffer",
    "ConvTranspose",
    "Dropout",
    "Embed",
    "FluidGRU",
    "FluidLSTM",
    "Identity",
    "LayerNorm",
    "ModuleList",
    "PaddedConv",
    "RMSNorm",
    "Sequential",
    "TiedLinear",
    "TiedModule",
    "weight_of",
]
