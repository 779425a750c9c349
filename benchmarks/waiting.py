"""Times what users call around training, beside each call's peer, for a small and a large model of transformers.

Each call is timed once, as users meet it, so the figures include compiling. PyTorch's ONNX exporter needs onnxscript.
`python benchmarks/waiting.py MiniLM` runs only the models whose names hold one of these words.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from flax import nnx
from onnxruntime import quantization
from timing import print_table

import converters

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}

Call = Callable[[], object]


def calls(name: str, folder: Path) -> dict[str, tuple[Call, str, Call]]:
    """For each of our functions: a call of it, and the name and a call of its peer. Later ones read earlier files."""
    auto_class = getattr(transformers, MODELS[name])
    source = auto_class.from_pretrained(name, dtype=torch.float32)
    source.config.use_cache = False
    model = converters.from_pretrained(name, auto_class=auto_class)
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 32))
    tokens, their_onnx = torch.tensor(ids), folder / "theirs.onnx"

    def both_gradients() -> None:
        source(tokens)[0].sum().backward()
        gradients = nnx.jit(nnx.grad(lambda model: model(ids)[0].sum()))(model)
        [np.asarray(gradient[...]) for _, gradient in nnx.to_flat_state(gradients)]

    def read_every_weight() -> Any:  # transformers only maps its file
        return [weight.sum() for weight in auto_class.from_pretrained(folder / "theirs").parameters()]

    sizes = {"input_ids": dict.fromkeys((0, 1), torch.export.Dim.AUTO)}
    return {
        "verify": (
            lambda: converters.verify(source, ids, model=model).ok or sys.exit("The two models differ."),
            "both models' forward and backward",
            both_gradients,
        ),
        "save_model": (
            lambda: converters.save_model(model, folder / "saved"),
            "transformers' `save_pretrained`",
            lambda: source.save_pretrained(folder / "theirs"),
        ),
        "load_model": (
            lambda: converters.load_model(folder / "saved"),
            "transformers' `from_pretrained`",
            read_every_weight,
        ),
        "save_pretrained": (
            lambda: converters.save_pretrained(model, folder / "ours"),
            "transformers' `save_pretrained`",
            lambda: source.save_pretrained(folder / "theirs again"),
        ),
        "export_weights": (
            lambda: converters.export_weights(model, "torch", folder / "ours.safetensors"),
            "safetensors' `save_model`",
            lambda: safetensors.torch.save_model(source, str(folder / "theirs.safetensors")),
        ),
        "export_onnx": (
            lambda: converters.export_onnx(model, folder / "ours.onnx", ids),
            "`torch.onnx.export`",
            lambda: torch.onnx.export(source, (tokens,), their_onnx, dynamic_shapes=sizes, verbose=False),
        ),
        "quantize": (
            lambda: converters.quantize(model, [ids] * 4),
            "onnxruntime's `quantize_static`",
            lambda: quantization.quantize_static(
                their_onnx, folder / "int8.onnx", Batches([ids] * 4), op_types_to_quantize=["MatMul"], per_channel=True
            ),
        ),
    }


class Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: list[np.ndarray]) -> None:
        self._remaining = iter({"input_ids": ids} for ids in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._remaining, None)


def seconds(call: Call) -> str:
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.2f}"


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore")
    for name in MODELS:
        if words and not any(word in name for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            rows = [
                {name: f"`{function}`", "fusedops, s": seconds(ours), "Peer": peer, "Peer, s": seconds(theirs)}
                for function, (ours, peer, theirs) in calls(name, Path(folder)).items()
            ]
        print_table(rows)


if __name__ == "__main__":
    main(sys.argv[1:])
