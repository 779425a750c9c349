"""Trains the PyTorch model of `fusedops demo`, and rewrites the files in `converters/cli/digits`.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository, under CC BY 4.0.
"""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

FOLDER = Path(__file__).parents[1] / "converters" / "cli" / "digits"
EPOCHS, BATCH = 20, 32


class DigitReader(nn.Module):
    """Reads an 8 x 8 image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.lstm = nn.LSTM(64, 24, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(48, 4, batch_first=True)
        self.fc = nn.Linear(48, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.norm(self.conv(images)).relu()
        rows, _ = self.lstm(features.permute(0, 2, 3, 1).flatten(2))
        attended, _ = self.attention(rows, rows, rows, need_weights=False)
        return self.fc((rows + attended).mean(1))


def train(images: torch.Tensor, labels: torch.Tensor) -> DigitReader:
    model = DigitReader()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


def save_traced(model: nn.Module, example: torch.Tensor, path: Path) -> None:
    """Leaves out the debug records, which hold the paths of the machine that traced it."""
    traced = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, example), traced)
    with zipfile.ZipFile(traced) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.infolist():
            if not member.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(member.filename), source.read(member))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.uint8)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )
    model = train(torch.tensor(train_images), torch.tensor(train_labels).long())
    with torch.no_grad():
        logits = model(torch.tensor(test_images)).numpy()
        save_traced(model, torch.tensor(test_images[:2]), FOLDER / "traced.pt")
    np.savez_compressed(
        FOLDER / "digits.npz",
        train_images=train_images,
        train_labels=train_labels,
        test_images=test_images,
        test_labels=test_labels,
        torch_logits=logits,
    )
    print(f"Accuracy on held-out digits: {(logits.argmax(-1) == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
