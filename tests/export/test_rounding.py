"""No export rounds a weight unless it is asked to."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import normal

from converters import ConversionError, export_paddle, export_weights, load_model, load_weights


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("step", [1e-5, 1e6])
def test_a_weight_keeps_its_sources_dtype_only_while_it_fits(rng, half, step):
    stored = {"weight": normal(rng, 3, 2).astype(half), "bias": normal(rng, 3).astype(half)}
    layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    load_weights(layer, stored, framework="torch")
    layer.kernel[...] += step

    exported = export_weights(layer, "torch")
    np.testing.assert_array_equal(exported["weight"], np.asarray(layer.kernel[...]).T, strict=True)
    np.testing.assert_array_equal(exported["bias"], stored["bias"], strict=True)
    assert export_weights(layer, "torch", dtype=jnp.bfloat16)["weight"].dtype == jnp.bfloat16


def test_a_paddle_program_in_half_precision_is_rounded_only_on_request(paddle, rng, tmp_path):
    source = paddle.nn.Sequential(paddle.nn.Linear(4, 3))
    source.to(dtype="bfloat16")
    program = export_paddle(load_model(source, paddle.ones([2, 4], "bfloat16")), tmp_path / "first")
    model = load_model(program)
    export_weights(model, "paddle", tmp_path / "same.pdiparams")
    assert (tmp_path / "same.pdiparams").read_bytes() == (tmp_path / "first.pdiparams").read_bytes()

    model[0].kernel[...] += normal(rng, 4, 3)
    with pytest.raises(ConversionError, match="would round its new float32 values"):
        export_paddle(model, tmp_path / "tuned")
    with pytest.raises(ConversionError, match="would round its new float32 values"):
        export_weights(model, "paddle", tmp_path / "first.pdiparams")
    rounded = load_model(export_paddle(model, tmp_path / "tuned", round_weights=True))
    np.testing.assert_array_equal(rounded[0].kernel[...], model[0].kernel[...].astype(jnp.bfloat16).astype(np.float32))
