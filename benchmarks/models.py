"""The rows of `speed.py` for whole models, converted from a trace. The weights are random."""

import warnings
from collections.abc import Iterator

import torch
from architectures import ResNet18, VoiceEncoder
from comparison import ON_GPU, Work
from flax import nnx

import converters


def converted(source: torch.nn.Module, example: torch.Tensor) -> nnx.Module:
    with warnings.catch_warnings(action="ignore"):
        return converters.load_model(torch.jit.trace(source, example, check_trace=False))


def encoder() -> torch.nn.Module:
    return torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True), 4)


def workloads() -> Iterator[Work]:
    for name, source, shapes, targets in [
        ("`TransformerEncoder`", encoder, [(8, 128, 512), (32, 512, 512)], [1.0, 1.3]),
        ("Resemblyzer", VoiceEncoder, [(32, 160, 40), (64, 160, 40)], [0.85, 2]),
        ("ResNet-18", ResNet18, [(8, 3, 224, 224), (128, 3, 224, 224)], [0.65, 1.3]),
    ]:
        shape = shapes[ON_GPU]
        yield Work(f"{name}, {' x '.join(map(str, shape))}, float32", shape, source, converted, target=targets[ON_GPU])
