"""What the tests of `generate` share."""

import dataclasses
import functools
import json

import numpy as np
import pytest
from flax import nnx
from jax import lax
from tiny_models import TOKENS, VOCABULARY, text_batch, tiny_model

from converters import generate, load_model
from converters.model.interface import set_source, source_of

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

NEW = 10
PROMPTS = {name: x[:, ::-1].copy() for name, x in text_batch(np.random.default_rng(0)).items()}
"""Padded on the left."""


def lively(source):
    """With small weights, a model that is tied to its embedding only repeats its last token."""
    with torch.no_grad():
        for name, weight in source.named_parameters():
            if weight.ndim > 1 and VOCABULARY not in weight.shape and weight.requires_grad and "conv" not in name:
                weight.mul_(4)
    return source


@functools.cache
def converted(kind):
    """Change neither the source nor the model."""
    torch.manual_seed(0)
    source = lively(tiny_model(kind))
    return source, load_model(source)


def their_tokens(source, inputs, max_new_tokens=NEW, **options):
    """Whisper has a `generate` of its own, which takes the prompt and the end token off."""
    tensors = {name: torch.tensor(np.asarray(x)) for name, x in inputs.items()}
    options |= {"max_new_tokens": max_new_tokens, "do_sample": False}
    return transformers.GenerationMixin.generate(source, **tensors, **options).numpy()


def assert_same_tokens(source, model, inputs, max_new_tokens=NEW, **options):
    expected = their_tokens(source, inputs, max_new_tokens, **options)
    np.testing.assert_array_equal(generate(model, **inputs, max_new_tokens=max_new_tokens, **options), expected)
    return expected


def with_config(model, config):
    """A copy with another generation config."""
    model, record = nnx.clone(model), source_of(model)
    pretrained = record.pretrained._replace(generation_config=json.dumps(TOKENS | config))
    set_source(model, dataclasses.replace(record, pretrained=pretrained))
    return model


class Uncached(nnx.Module):
    """Computes what `inner` does, where the cache cannot reach."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, *args, **kwargs):
        return lax.cond(True, lambda: self.inner(*args, **kwargs), lambda: self.inner(*args, **kwargs))
