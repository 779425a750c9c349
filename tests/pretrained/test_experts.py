"""What a converted mixture of experts becomes on an accelerator."""

import jax
import pytest
from flax import nnx
from tiny_models import text_batch, tiny_model

from converters import load_model

pytest.importorskip("transformers")


@pytest.mark.slow
def test_a_step_of_mixtral_uses_ragged_dot_and_no_loop(torch, rng):
    graph, weights, rest = nnx.split(load_model(tiny_model("mixtral")), nnx.Param, ...)

    def loss(weights, rest, batch):
        return nnx.merge(graph, weights, rest, copy=True)(**batch, labels=batch["input_ids"]).loss

    traced = jax.jit(jax.grad(loss)).trace(weights, rest, text_batch(rng))
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "ragged_dot" in text
        assert "stablehlo.while" not in text
