"""Released models, fine-tuned here, give our outputs at home."""

import numpy as np
import optax
import pytest
import released
from capturing import assert_same, convert
from flax import nnx
from parity import assert_close, normal

from converters import export_weights, load_model

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore:.*torch.jit")]
call = nnx.jit(lambda model, x: model(x))


def fine_tune(model, x):
    """Three steps towards random outputs, which move every weight and statistic."""
    before, optimizer = call(model, x), nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
    direction = normal(np.random.default_rng(1), *before.shape)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: (model(x) * direction).sum())(model))

    model.train()
    for _ in range(3):
        step(model, optimizer, x)
    model.eval()
    assert abs(call(model, x) - before).max() > 1e-2


def encoder():
    from torch import nn

    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 3).eval()


@pytest.mark.parametrize(
    ("make", "shape"),
    [(released.torch_resnet18, (4, 3, 64, 64)), (released.torch_resemblyzer, (2, 160, 40)), (encoder, (3, 9, 64))],
)
def test_pytorch(torch, rng, tmp_path, make, shape):
    from safetensors.torch import load_file

    source, x = make(), abs(normal(rng, *shape)) / 4
    fine_tune(model := convert(source, [x], "traced"), x)
    export_weights(model, "torch", tmp_path / "tuned.safetensors")
    source.load_state_dict(load_file(tmp_path / "tuned.safetensors"))
    assert_same(source, model, x, tolerance=1e-4)


def test_ocr_in_paddle_s_predictor(paddle, rng, tmp_path):
    program, x = released.rapidocr("models/ch_PP-OCRv4_rec_infer/inference.pdmodel"), normal(rng, 2, 3, 48, 64) / 2
    fine_tune(model := load_model(program), x)
    export_weights(model, "paddle", tmp_path / "tuned.pdiparams")
    assert_close(call(model, x), released.predict(paddle, program, tmp_path / "tuned.pdiparams", x=x), 1e-4)
