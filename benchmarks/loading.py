"""Times `load_model` beside PyTorch's own loaders, on graphs of growing size: `python benchmarks/loading.py`."""

import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from architectures import ResNet18

from converters import load_model


def encoder(depth: int) -> torch.nn.Module:
    return torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), depth)


def seconds(load: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    load(path)
    return time.perf_counter() - start


def main() -> None:
    warnings.simplefilter("ignore")
    models = {"ResNet-18": (ResNet18(), torch.randn(2, 3, 64, 64))}
    models |= {f"Encoder, {depth} layers": (encoder(depth), torch.randn(2, 5, 32)) for depth in (4, 40)}
    print("| Model | TorchScript, s | `torch.jit.load` | `.pt2`, s | `torch.export.load` |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        traced, exported = Path(folder, "model.pt"), Path(folder, "model.pt2")
        for name, (source, x) in models.items():
            torch.jit.trace(source.eval(), x, check_trace=False).save(traced)
            torch.export.save(torch.export.export(source, (x,)), exported)
            runs = (load_model, traced), (torch.jit.load, traced), (load_model, exported), (torch.export.load, exported)
            print(f"| {name} | {' | '.join(f'{seconds(*run):.2f}' for run in runs)} |", flush=True)


if __name__ == "__main__":
    main()
