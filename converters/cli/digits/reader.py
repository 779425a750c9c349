"""The demo's model in Flax, with the attribute names of its PyTorch original."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from fusedops import LSTM, BatchNorm, MultiHeadAttention


class DigitReader(nnx.Module):
    """Reads an 8 x 8 image row by row."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 8, (3, 3), padding=1, use_bias=False, rngs=rngs)
        self.norm = BatchNorm(8)
        self.lstm = LSTM(64, 24, bidirectional=True, rngs=rngs)
        self.attention = MultiHeadAttention(48, 4, rngs=rngs)
        self.fc = nnx.Linear(48, 10, rngs=rngs)

    def __call__(self, images: Float[ArrayLike, "batch 1 8 8"]) -> Float[Array, "batch 10"]:
        features = nnx.relu(self.norm(self.conv(jnp.moveaxis(images, 1, -1))))
        rows, _ = self.lstm(features.reshape(-1, 8, 64))
        return self.fc((rows + self.attention(rows)).mean(1))
