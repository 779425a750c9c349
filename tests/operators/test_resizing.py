"""With 64 bits on, resizing is as accurate as PyTorch's in float64."""

import jax
import numpy as np
import pytest

from converters.ops.registry import OPERATORS

SMOOTH = {
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_trilinear3d": 3,
    "upsample_bicubic2d": 2,
    "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 2,
}


def assert_same_in_64_bits(torch, name, x, *args):
    theirs = getattr(torch.ops.aten, name)(torch.tensor(x), *args).numpy()
    with jax.enable_x64():
        ours = jax.jit(lambda x: OPERATORS[name].function(x, *args))(x)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_resizing(torch, rng, name):
    rank = SMOOTH[name]
    x = rng.standard_normal((2, 3, *(7, 11, 5)[:rank]))
    assert_same_in_64_bits(torch, name, x, [13, 6, 9][:rank], True, None)
    assert_same_in_64_bits(torch, name, x, None, False, [1.7, 0.6, 2.3][:rank])


@pytest.mark.parametrize("name", ["upsample_nearest", "_upsample_nearest_exact"])
def test_nearest_positions_on_a_boundary(torch, rng, name):
    for length, size in [(14, 46), (26, 22), (2, 82), (6, 74), (2, 41), (10, 47)]:
        assert_same_in_64_bits(torch, f"{name}1d", rng.standard_normal((1, 2, length)), [size], None)
        assert_same_in_64_bits(torch, f"{name}2d", rng.standard_normal((1, 2, length, 3)), [size, 90], None)
