"""What the tests of timm, diffusers and sentence-transformers share."""

import subprocess
import sys

import jax
import numpy as np
from flax import nnx
from parity import assert_close, normal, to_numpy

import converters


def perturbed(source):
    """In eval mode, and with no weight at its initial zeros or ones."""
    for weight in source.parameters():
        weight.data += 0.1 * weight.data.clone().normal_()
    return source.eval()


def change(model, rng, kind=nnx.Param):
    """As training would."""
    nnx.update(model, jax.tree.map(lambda x: x + 0.05 * normal(rng, *x.shape), nnx.state(model, kind)))


def with_adapters(model, rng, **options):
    converters.add_lora(model, rngs=nnx.Rngs(0), **{"rank": 2, "alpha": 5} | options)
    change(model, rng, nnx.LoRAParam)
    return model


def assert_same(model, source, *args, method="__call__", **kwargs):
    import torch

    torch_args, torch_kwargs = jax.tree.map(torch.tensor, (args, kwargs))
    expected = getattr(source.eval(), method)(*torch_args, **torch_kwargs)
    actual = nnx.jit(lambda model, args, kwargs: getattr(model, method)(*args, **kwargs))(model, args, kwargs)
    if isinstance(expected, dict):
        actual, expected = dict(actual), dict(expected)
    assert_close(actual, jax.tree.map(to_numpy, expected), 1e-4)
    assert any(np.ptp(x) > 1e-3 for x in jax.tree.leaves(actual))


def save_without_torch(model, folder):
    """Through `save_model`, and a process in which PyTorch and its libraries cannot be imported."""
    converters.save_model(model, folder.with_name("saved"))
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "timm", "diffusers", "huggingface_hub"]))
import converters
converters.save_pretrained(converters.load_model(sys.argv[1]), sys.argv[2])
"""
    subprocess.run([sys.executable, "-c", script, folder.with_name("saved"), folder], check=True)
