"""Writes `tests/data/saved/version-N` for a new format version. The folders of earlier versions never change.

`make_earlier_fixtures.py` then adds trained models, with their Orbax checkpoints.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from flax import nnx
from torch import nn

from converters import export_weights, load_model, quantize, save_model
from converters.saving import VERSION

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import every_layer
import stored

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "saved" / f"version-{VERSION}"


class Tagger(nn.Module):
    """Scripted, with state, a tied weight, and a layer of each family."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(7, 4, 0), nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3)
        self.lstm, self.attention = nn.LSTM(3, 2, bidirectional=True), nn.MultiheadAttention(4, 2)
        self.mix = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.LayerNorm(4))
        self.head, self.total = nn.Linear(4, 7), torch.zeros(1)
        self.head.weight = self.embed.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.lstm(self.norm(self.conv(self.embed(ids).transpose(1, 2))).permute(2, 0, 1))[0]
        logits = self.head(self.mix(self.attention(x, x, x)[0]))
        self.total = self.total + logits.mean()
        return logits + self.total


@torch.no_grad()
def save_tagger() -> None:
    torch.manual_seed(0)
    source, ids = Tagger().eval(), torch.randint(7, (2, 6))
    for tensor in source.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.1)
    FOLDER.mkdir(parents=True)
    save_model(load_model(torch.jit.script(source)), FOLDER)
    arrays = {f"state.{name}": tensor for name, tensor in source.state_dict().items()}
    np.savez_compressed(FOLDER / "io.npz", ids=ids, **arrays, **{f"out.{call}": source(ids) for call in range(2)})


def save_stored_models() -> None:
    for kind in stored.SAVED:
        save_model(load_model(stored.read(kind)[0]), FOLDER / Path(kind).name)


def save_int8() -> None:
    path, inputs = stored.read(stored.SAVED[-1])
    model = quantize(load_model(path), [inputs])
    output = nnx.jit(lambda model: model(*inputs))(model)
    save_model(model, FOLDER / "int8")
    np.savez_compressed(FOLDER / "int8" / "io.npz", output=output)


def save_every_layer() -> None:
    """They hang on a converted model, which never calls them, since only a `Model` can be saved."""
    model = load_model(nn.Sequential(nn.Linear(2, 2)), torch.ones(3, 2))
    layers = every_layer.build(np.random.default_rng(0))
    arrays = {f"exported.{name}": tensor for name, tensor in export_weights(layers["loaded"], "torch").items()}
    for name, layer in layers.items():
        with warnings.catch_warnings(action="ignore"):
            setattr(model, name, layer)
        arrays |= {f"{name}.{index}": output for index, output in enumerate(every_layer.run(name, layer))}
    save_model(model, FOLDER / "every-layer")
    np.savez_compressed(FOLDER / "every-layer" / "io.npz", **arrays)


def main() -> None:
    save_tagger()
    save_stored_models()
    save_int8()
    save_every_layer()
    (FOLDER / "vocabulary.json").write_text(json.dumps(stored.vocabulary(), indent=0) + "\n")


if __name__ == "__main__":
    main()
