"""Prints the accuracy of two models on held-out digits: in float, in int8, and fine-tuned in int8."""

import numpy as np
import torch
from architectures import ResNet18
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import converters
from converters.cli import digits


def compare(name: str, model: converters.Model, data: dict[str, np.ndarray], steps: int, rate: float) -> None:
    def accuracy(model: nnx.Module) -> str:
        return f"{(digits.predict(model, data['test_images']).argmax(-1) == data['test_labels']).mean():.1%}"

    rounded = converters.quantize(model, np.split(data["train_images"][:256], 4))
    before = accuracy(rounded)
    list(digits.fine_tune(rounded, data["train_images"], data["train_labels"], steps, rate))
    print(f"| {name} | {accuracy(model)} | {before} | {accuracy(rounded)} |", flush=True)


def main() -> None:
    data = dict(digits.load_data())
    print("| Model | Float | int8 | int8, fine-tuned |\n|---|---|---|---|")
    compare("The demo's", digits.build_model(), data, steps=100, rate=3e-4)

    for name in ("train_images", "test_images"):
        data[name] = np.kron(2 * data[name] - 1, np.ones((1, 3, 4, 4), np.float32))
    source = ResNet18().eval()
    source.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model = converters.load_model(torch.jit.trace(source, torch.tensor(data["test_images"][:2])))
    model.fc = nnx.Linear(512, 10, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    list(digits.fine_tune(model, data["train_images"], data["train_labels"], steps=120, rate=2e-3))
    compare("ResNet-18", model, data, steps=40, rate=1e-5)


if __name__ == "__main__":
    main()
