"""Writes `tests/data/saved/version-N/CASE.tar.xz` for the cases of `tests/earlier.py` that are named, or for all.

Put a checkout of a release first on `PYTHONPATH` to write that release's files. Each archive has:

- `model`, the folder of a model that has been trained for two steps, and `checkpoint`, from Orbax at that moment;
- `expected.npz`, with its weights, what the source's framework computes from them, and the release's own next step.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint
from flax import nnx

import converters
from converters.saving import VERSION

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import earlier

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "saved" / f"version-{VERSION}"


def source_results(case: str, source, weights: dict) -> dict:
    x = earlier.inputs_of(case)
    if case == "paddle":
        import paddle

        source.set_state_dict(weights)
        return {"output": source(paddle.to_tensor(x)).numpy()}

    import torch

    source.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    results = {"output": earlier.output_of(source, torch.tensor(x)).detach().float().numpy()}
    if case in earlier.PRETRAINED and source.can_generate():
        results["tokens"] = source.generate(torch.tensor(x), max_new_tokens=4, do_sample=False).numpy()
    return results


def write(case: str, folder: Path) -> None:
    source, x = earlier.source_of(case), earlier.inputs_of(case)
    framework = "paddle" if case == "paddle" else "torch"
    model = earlier.convert(case, source)
    optimizer = earlier.optimizer_for(case, model)
    model.train()
    for _ in range(2):
        earlier.train_step(model, optimizer, x)

    converters.save_model(model, folder / "model")
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", nnx.state((model, optimizer)))
    weights = earlier.arrays_of(converters.export_weights(model, framework))
    expected = {f"weights.{name}": array for name, array in weights.items()} | source_results(case, source, weights)
    expected["training_loss"] = earlier.train_step(*nnx.clone((model, optimizer)), x)

    model.eval()  # so that the next step does not depend on which stream draws what
    if case in ("attention", "bert"):
        rounded = converters.quantize(model, [(x,)])
        converters.save_model(rounded, folder / "int8")
        expected["int8"] = nnx.jit(earlier.output_of)(rounded, x)
    earlier.train_step(model, optimizer, x)
    after = earlier.arrays_of(converters.export_weights(model, framework))
    np.savez(folder / "expected.npz", **expected, **{f"next.{name}": array for name, array in after.items()})


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


def main() -> None:
    for case in sys.argv[1:] or earlier.CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(case, Path(folder))
            with tarfile.open(FOLDER / f"{case}.tar.xz", "w:xz") as archive:
                archive.add(folder, ".", filter=without_owner)


if __name__ == "__main__":
    main()
