"""Times loading beside each framework's own loader, for ResNet-18 and at ten times a usual size."""

import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path

import paddle
import torch
from architectures import ResNet18

from converters import load_model, read_checkpoint, save_model

Load = Callable[[Path], object]


def seconds(load: Load, path: Path) -> float:
    start = time.perf_counter()
    load(path)
    return time.perf_counter() - start


def row(name: str, path: Path, ours: Load, theirs: Load | None) -> None:
    first, peer = seconds(ours, path), f"{seconds(theirs, path):.2f}" if theirs else "-"
    tracemalloc.start()
    ours(path)
    print(f"| {name} | {first:.2f} | {peer} | {tracemalloc.get_traced_memory()[1] / 1e6:.1f} |", flush=True)
    tracemalloc.stop()


def torch_rows(name: str, source: torch.nn.Module, x: torch.Tensor, folder: Path) -> None:
    torch.jit.trace(source.eval(), x, check_trace=False).save(traced := folder / "model.pt")
    row(f"{name}, TorchScript", traced, load_model, torch.jit.load)
    torch.export.save(torch.export.export(source, (x,)), exported := folder / "model.pt2")
    row(f"{name}, `.pt2`", exported, load_model, torch.export.load)
    torch.save(source.state_dict(), weights := folder / "weights.pt")
    row(f"{name}, `torch.save`", weights, read_checkpoint, torch.load)
    save_model(load_model(traced), saved := folder / "saved")
    row(f"{name}, `save_model`", saved, load_model, None)


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    print("| Model | Ours, s | The framework's, s | Our peak in Python, MB |\n" + "|---" * 4 + "|")
    torch_rows("ResNet-18", ResNet18(), torch.randn(2, 3, 64, 64), folder)
    for depth in (6, 60):
        encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), depth)
        torch_rows(f"{depth} encoder layers", encoder, torch.randn(2, 5, 32), folder)
        twin = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(32, 4, 64), depth)
        paddle.jit.save(twin, str(prefix := folder / "paddle"), [paddle.static.InputSpec([None, None, 32])])
        row(f"{depth} encoder layers, PIR", prefix, load_model, lambda path: paddle.jit.load(str(path)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
