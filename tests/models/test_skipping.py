"""Under `jit`, a model leaves out the rows on which no result depends, and still computes what its source does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, add_lora, export_weights, load_model, save_model
from converters.model.runtime import skipping
from converters.model.runtime.skipping import replay
from fusedops import dot_product_attention
from fusedops.kernels import native
from fusedops.kernels.linear import project

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not native.library.instruction_sets(), reason="the native kernels are not built")
nn, F = torch.nn, torch.nn.functional

BATCH, LENGTH, WIDTH, VOCABULARY = 5, 17, 12, 31
MASK = np.arange(LENGTH) < np.array([11, 3, LENGTH, 1, 8])[:, None]
MASK[0] = MASK[0, ::-1]  # padded on the left


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.up = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, mask):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        x = x + self.out(self.scaled(heads.transpose(1, 2).flatten(2)))
        return x + F.gelu(self.scaled(self.up(x)))

    def scaled(self, x):
        return x * x.pow(2).sum(-1, keepdim=True).rsqrt() * self.gain  # a row of zeros would give NaN


class Encoder(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.output, self.conv, self.head = nn.Linear(WIDTH, VOCABULARY), nn.Conv1d(WIDTH, WIDTH, 3, padding=1), head

    def forward(self, ids, mask, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self, x, mask, labels)


def shifted_loss(model, x, mask, labels):
    logits = 3 * torch.tanh(model.output(x) / 3)
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)


def with_logits(model, x, mask, labels):
    logits = model.output(x)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


HEADS = {
    "first token": lambda model, x, mask, labels: model.output(x[:, 0]),
    "last real token": lambda model, x, mask, labels: x[torch.arange(x.shape[0]), (mask.cumsum(1)).argmax(1)],
    "masked mean": lambda model, x, mask, labels: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "masked maximum": lambda model, x, mask, labels: x.masked_fill(~mask[..., None], -9).amax(1),
    "shifted loss": shifted_loss,
    "weighted loss": lambda model, x, mask, labels: F.cross_entropy(
        model.output(x).flatten(0, 1), labels.flatten(), torch.arange(VOCABULARY) / 9.0
    ),
    "narrow head": lambda model, x, mask, labels: (F.linear(x, model.output.weight[:3]).sum(-1) * mask).sum(1),
    "loss and logits": with_logits,
    "regrouped classes": lambda model, x, mask, labels: F.cross_entropy(
        F.linear(x, model.output.weight[:30]).view(-1, 15), labels.clamp(max=14).flatten().repeat_interleave(2)
    ),
    "flat logits": lambda model, x, mask, labels: model.output(x).flatten(0, 1),
    "last position": lambda model, x, mask, labels: F.linear(x[:, -1], model.output.weight[:1]),
    "mean": lambda model, x, mask, labels: x.mean(1),
    "convolution": lambda model, x, mask, labels: model.conv(x.transpose(1, 2)).transpose(1, 2),
    "neighbours": lambda model, x, mask, labels: x[:, 1:] - x[:, :-1],
}
MIXING = "mean", "convolution", "neighbours"


@pytest.fixture
def hints(monkeypatch):
    """The rows that each product is told to compute, in any order."""
    found, run_kernel = [], replay._run_kernel

    def noting(kernel, operands, needed):
        if isinstance(kernel, native.Linear):
            jax.debug.callback(lambda needed: found.append(np.asarray(needed)), needed)
        return run_kernel(kernel, operands, needed)

    monkeypatch.setattr(replay, "_run_kernel", noting)
    return found


def draw(head, rng):
    ids = rng.integers(VOCABULARY, size=MASK.shape)
    inputs = ids, MASK, np.where(MASK & (rng.random(MASK.shape) < 0.7), ids, -100)
    return randomize(Encoder(HEADS[head]), rng).eval(), inputs


def assert_as_source(source, model, inputs, rng, real=lambda y: y):
    expected = [real(y) for y in jax.tree.leaves(source(*map(torch.tensor, inputs)))]
    cotangents = [np.asarray(normal(rng, *y.shape)) / 8 for y in expected]
    torch.autograd.backward(expected, list(map(torch.tensor, cotangents)))

    def loss(model, inputs):
        outputs = [real(y) for y in jax.tree.leaves(model(*inputs))]
        return sum((y * cotangent).sum() for y, cotangent in zip(outputs, cotangents, strict=True)), outputs

    gradients, outputs = nnx.jit(nnx.grad(loss, has_aux=True))(model, inputs)
    assert_close(outputs, list(map(to_numpy, expected)), 1e-4)
    twin = nnx.clone(model)
    nnx.update(twin, gradients)
    ours = export_weights(twin, "torch")
    theirs = {name: to_numpy(x.grad) for name, x in source.named_parameters() if x.grad is not None}
    assert_close({name: ours[name] for name in theirs}, theirs, 1e-4)
    jax.effects_barrier()


@pytest.mark.parametrize(
    "head",
    ["first token", "last real token", "masked mean", "masked maximum", "shifted loss", "weighted loss", "narrow head"],
)
def test_padding_that_no_result_shows_is_skipped(head, rng, hints):
    source, inputs = draw(head, rng)
    assert_as_source(source, load_model(source, *inputs, remat=head == "masked mean"), inputs, rng)
    assert len(hints) >= 9
    # A padded position is still read if it is the first, or comes before a label.
    assert max(needed.sum() for needed in hints) <= MASK.sum() + 1
    assert head != "first token" or min(needed.sum() for needed in hints) == BATCH


@pytest.mark.parametrize("head", ["loss and logits", "regrouped classes", "mean", "convolution"])
def test_padding_that_a_result_shows_is_computed(head, rng, hints):
    source, inputs = draw(head, rng)
    assert_as_source(source, load_model(source, *inputs), inputs, rng)
    assert not hints or head == "regrouped classes"


def test_skip_padding(rng, hints, tmp_path):
    source, inputs = draw("loss and logits", rng)
    inputs[2][1, -1] = 4  # a label at a padded position still counts
    save_model(load_model(source, *inputs), tmp_path / "model")
    model = load_model(tmp_path / "model", skip_padding=True)
    assert_as_source(source, model, inputs, rng, real=lambda y: y[MASK] if y.ndim else y)
    assert {needed.sum() for needed in hints} == {MASK.sum() + 1}

    add_lora(model, rank=8, rngs=nnx.Rngs(0))
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: jnp.asarray(normal(rng, *x.shape) / 9), adapters))
    step = nnx.value_and_grad(lambda model: model(*inputs)[0], argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert_close(nnx.jit(step)(model), step(model), 1e-4)


@pytest.mark.parametrize("head", MIXING)
def test_skip_padding_is_refused_where_rows_mix(head, rng):
    source, inputs = draw(head, rng)
    with pytest.raises(ConversionError, match="mixes the padded positions"):
        load_model(source, *inputs, skip_padding=True)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["flat logits", "last position"])
def test_skip_padding_keeps_results_that_have_no_positions(head, rng):
    source, inputs = draw(head, rng)
    actual = nnx.jit(lambda model: model(*inputs))(load_model(source, *inputs, skip_padding=True))
    assert_close(actual, to_numpy(source(*map(torch.tensor, inputs))), 1e-4)


@pytest.mark.slow
def test_skip_padding_in_torchs_own_encoder(rng, hints):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 20, batch_first=True)
    source = randomize(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), rng).eval()
    x = normal(rng, *MASK.shape, WIDTH)
    model = load_model(source, x, example_kwargs={"src_key_padding_mask": ~MASK}, skip_padding=True)
    actual = nnx.jit(lambda model, padding: model(x, src_key_padding_mask=padding))(model, ~MASK)
    assert_close(actual[MASK], to_numpy(source(torch.tensor(x), src_key_padding_mask=torch.tensor(~MASK)))[MASK], 1e-4)
    jax.effects_barrier()
    assert {needed.sum() for needed in hints} == {MASK.sum()}


@pytest.mark.slow
def test_a_loss_in_another_dtype_than_its_layer(rng):
    source, inputs = draw("loss and logits", rng)
    source.head = lambda model, x, mask, labels: F.cross_entropy(model.output(x).float().mT, labels)
    with jax.enable_x64():
        assert_as_source(source.double(), load_model(source, *inputs), inputs, rng)


def test_skip_padding_needs_a_mask(rng):
    with pytest.raises(ConversionError, match="needs attention with a padding mask"):
        load_model(nn.Linear(9, 10), torch.ones(3, 4, 9), skip_padding=True)


@pytest.mark.slow
def test_an_edit_that_mixes_rows_is_seen(rng):
    source, inputs = draw("first token", rng)
    model = load_model(source, *inputs)
    model.blocks[2].up = nnx.Conv(WIDTH, WIDTH, 3, rngs=nnx.Rngs(0))
    assert_close(nnx.jit(lambda model: model(*inputs))(model), model(*inputs))

    seen = []  # code of the user's may keep what it sees
    model.blocks[1].up = lambda x: seen.append(x) or x
    assert_close(nnx.jit(lambda model: (model(*inputs), seen[-1]))(model), (model(*inputs), seen[-1]))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_logits_are_held_only_if_they_are_read(platform, rng):
    source, inputs = draw("loss and logits", rng)
    graph, state = nnx.split(load_model(source, *inputs, implementation=None if platform == "cpu" else "reference"))

    def has_logits(result):
        step = jax.grad(lambda state: nnx.merge(graph, state)(*inputs)[result].sum(), allow_int=True)
        text = jax.jit(step).trace(state).lower(lowering_platforms=(platform,)).as_text()
        return any(f"{rows}x{VOCABULARY}xf32" in text for rows in (MASK.size, f"{BATCH}x{LENGTH}"))

    assert has_logits(1)
    assert not has_logits(0)


STEPS = [
    lambda x, mask: x[:, ::-1],
    lambda x, mask: jnp.roll(x, 2, 1),
    lambda x, mask: jnp.roll(x, 1, 0),
    lambda x, mask: jnp.pad(x[:, 2:], [(0, 0), (1, 1), (0, 0)], constant_values=0.5),
    lambda x, mask: jnp.cumsum(x, 1) / 4,
    lambda x, mask: x + x[:, :1],
    lambda x, mask: x + x.mean(0, keepdims=True),
    lambda x, mask: x.swapaxes(0, 1).reshape(x.shape),
    lambda x, mask: x.swapaxes(1, 2).reshape(x.shape),
    lambda x, mask: jnp.concatenate(jnp.split(x, [5], -1)[::-1], -1),
    lambda x, mask: jnp.concatenate(jnp.split(x, [5], 1)[::-1], 1),
    lambda x, mask: jnp.stack(jnp.unstack(x, axis=1)[::-1], 1),
    lambda x, mask: jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape),
    lambda x, mask: x * mask[..., None],
    lambda x, mask: jnp.where(mask[..., None], 0.3, x),
    lambda x, mask: jnp.take_along_axis(x, jnp.cumsum(mask, 1)[..., None] // 2, 1),
    lambda x, mask: jnp.einsum("btd,bsd,bse->bte", x, x[:, :3], x[:, 5:8]) / 9,
    lambda x, mask: jnp.take_along_axis(x, jnp.argsort(x, -1), -1),
    lambda x, mask: x * (x.sum(-1) * mask)[..., None],
    lambda x, mask: dot_product_attention(
        *[x[:, :, None]] * 3, mask=jnp.tril(mask[:, None, None] & mask[:, None, :, None], -1), mask_value=-1e9
    )[:, :, 0],
    lambda x, mask: jax.nn.relu(x) + jnp.sort(x, -1),
    lambda x, mask: dot_product_attention(*[x[:, :, None]] * 3, mask=mask[:, None, None])[:, :, 0],
    lambda x, mask: dot_product_attention(*[x[:, :, None]] * 3, jnp.where(mask, 0, -3e38)[:, None, None])[:, :, 0],
    lambda x, mask: dot_product_attention(
        *[x[:, :, None]] * 3, mask=mask[:, None, None], is_causal=True, mask_value=-3e38
    )[:, :, 0],
]
ENDS = [lambda x, mask: x[:, 1], lambda x, mask: x[1:3, ::4], lambda x, mask: (x * mask[..., None]).sum(1)]


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_any_program_gives_the_same_with_and_without_skipping(seed):
    rng = np.random.default_rng(seed)
    steps, end = [STEPS[seed], STEPS[rng.integers(len(STEPS))]], ENDS[seed % len(ENDS)]
    model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(seed))
    inputs = normal(rng, BATCH, LENGTH, WIDTH), MASK & (np.arange(BATCH) != 3)[:, None]  # with an empty row

    def call(model, inputs):
        x, mask = inputs
        for step in steps:
            x = step(jnp.tanh(project(x, model.kernel[...], None)), mask)
        return end(x, mask)

    results = nnx.jit(lambda model, inputs: (skipping.call_and_skip(call, model, inputs), call(model, inputs)))
    assert_close(*results(model, inputs))


def test_a_dict_keeps_its_order(rng):
    source, inputs = draw("first token", rng)
    source.head = lambda model, x, mask, labels: {"second": x[:, 1], "first": x[:, 0]}
    model = load_model(source, *inputs)
    actual = nnx.jit(lambda model: list(model(*inputs).values()))(model)
    assert_close(actual, list(map(to_numpy, source(*map(torch.tensor, inputs)).values())))
