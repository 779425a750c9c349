"""Convolutions under `dtype=bfloat16` on a CPU."""

import jax.numpy as jnp
import pytest
from flax import nnx
from parity import assert_close, normal, randomize

from converters import load_model
from fusedops.kernels.native import library

pytestmark = pytest.mark.skipif(not library.instruction_sets(), reason="the native kernels were not built")


def test_under_jit_nothing_is_rounded_between_a_weight_and_the_batch_norm(torch, rng):
    source = randomize(torch.nn.Sequential(torch.nn.Conv2d(3, 9, 2, bias=False), torch.nn.BatchNorm2d(9)), rng).train()
    x = normal(rng, 4, 3, 7, 6).astype("bfloat16").astype("float32")
    model = load_model(source, x, dtype=jnp.bfloat16)
    model.train()
    y = nnx.jit(lambda model, x: model(x))(model, x)
    assert_close(y, source(torch.tensor(x)).detach(), 1e-2)
    assert_close(model[1].mean[...], source[1].running_mean)
