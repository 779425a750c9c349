"""Differentiable Flax NNX modules that mirror the fused operators of PyTorch and Paddle."""

from fusedops import versions as versions  # first: it explains why importing Flax fails

# isort: split
from fusedops import mmdnn, quant
from fusedops.attention import MultiHeadAttention
from fusedops.batchnorm import BatchNorm, StaticBatchNorm
from fusedops.dot_product import dot_product_attention
from fusedops.layers import Conv, ConvTranspose, Dropout, LayerNorm, Linear, RMSNorm
from fusedops.losses import linear_cross_entropy
from fusedops.ragged import Ragged
from fusedops.recurrent import GRU, LSTM, SimpleRNN

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "RMSNorm",
    "Ragged",
    "SimpleRNN",
    "StaticBatchNorm",
    "dot_product_attention",
    "linear_cross_entropy",
    "mmdnn",
    "quant",
]
