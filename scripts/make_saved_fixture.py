"""Writes `tests/data/saved/version-N` for a new format version. The folders of earlier versions never change."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from converters import load_model, quantize, save_model
from converters.saving import VERSION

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
def main() -> None:
    torch.manual_seed(0)
    source, ids = Tagger().eval(), torch.randint(7, (2, 6))
    for tensor in source.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.1)
    FOLDER.mkdir(parents=True)
    save_model(load_model(torch.jit.script(source)), FOLDER)
    arrays = {f"state.{name}": tensor for name, tensor in source.state_dict().items()}
    np.savez_compressed(FOLDER / "io.npz", ids=ids, **arrays, **{f"out.{call}": source(ids) for call in range(2)})

    sys.path.append(str(FOLDER.parents[2]))
    import stored

    for kind in stored.SAVED:
        path, inputs = stored.read(kind)
        save_model(load_model(path), FOLDER / Path(kind).name)
    save_model(quantize(load_model(path), [inputs]), FOLDER / "int8")
    (FOLDER / "vocabulary.json").write_text(json.dumps(stored.vocabulary(), indent=0) + "\n")


if __name__ == "__main__":
    main()
