"""Prints the peak memory of a process that takes one training step of attention over 16,384 tokens. For Linux."""

import resource

import jax
import numpy as np
from flax import nnx

import fusedops

if __name__ == "__main__":
    attend = fusedops.MultiHeadAttention(256, 4, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((1, 16384, 256), np.float32)
    jax.block_until_ready(jax.jit(jax.grad(lambda attend, x: attend(x, is_causal=True).sum(), (0, 1)))(attend, x))
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
