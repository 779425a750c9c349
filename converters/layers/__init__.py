"""The layers of converted models that neither Flax nor `fusedops` has."""

from converters.layers.fluid import FluidGRU, FluidLSTM
from converters.layers.stock import ConvTranspose, Dropout, Embed, Identity, LayerNorm, PaddedConv, RMSNorm, TiedLinear

__all__ = [
    "ConvTranspose",
    "Dropout",
    "Embed",
    "FluidGRU",
    "FluidLSTM",
    "Identity",
    "LayerNorm",
    "PaddedConv",
    "RMSNorm",
    "TiedLinear",
]
