"""The layers of converted models that neither Flax nor `fusedops` has."""

from converters.layers.fluid import FluidGRU, FluidLSTM
from converters.layers.stock import Embed, Identity, PaddedConv, TiedLinear

__all__ = ["Embed", "FluidGRU", "FluidLSTM", "Identity", "PaddedConv", "TiedLinear"]
