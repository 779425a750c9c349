import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, assert_trains_alike, build, normal, outputs_and_gradients, randomize, randomize_flax

from fusedops import GRU, LSTM, SimpleRNN

STEPS, INPUTS, HIDDEN = 7, 3, 5
KINDS = {"LSTM": LSTM, "GRU": GRU, "RNN": SimpleRNN}
EVERY_CELL = pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LSTM, {}),
        (LSTM, {"proj_size": 2}),
        (GRU, {"bidirectional": True}),
        (GRU, {"reset_after": False}),
        (SimpleRNN, {}),
    ],
    ids=["lstm", "projected", "gru", "reset-first", "simple"],
)


def random_state(rng, layer, *batch):
    widths = [layer.proj_size or HIDDEN, HIDDEN] if isinstance(layer, LSTM) else [HIDDEN]
    return [normal(rng, len(layer.cells), *batch, width) for width in widths]


def as_state(parts):
    return parts[0] if len(parts) == 1 else tuple(parts) or None


@pytest.mark.parametrize(
    ("kind", "options", "batch", "given_state", "lengths"),
    [
        ("LSTM", {}, (9,), False, None),  # a batch of 8 or more multiplies inside the loop
        ("LSTM", {"bidirectional": True}, (9,), True, [7, 1, 4, 6, 2, 7, 3, 5, 5]),
        ("LSTM", {"num_layers": 2, "proj_size": 2}, (4,), True, [3, 7, 1, 5]),
        ("LSTM", {"bias": False, "batch_first": False, "implementation": "reference"}, (4,), True, [3, 7, 1, 5]),
        ("GRU", {"batch_first": False}, (4,), False, None),
        ("GRU", {"num_layers": 2, "bidirectional": True}, (4,), True, [3, 6, 1, 5]),
        ("GRU", {"bias": False}, (), True, None),
        ("RNN", {"num_layers": 3}, (4,), True, [3, 7, 1, 5]),
        ("RNN", {"nonlinearity": "relu", "bias": False}, (9,), True, None),
    ],
)
def test_trains_as_pytorch_does(torch, rng, kind, options, batch, given_state, lengths):
    options = {"batch_first": True} | options
    theirs = {key: value for key, value in options.items() if key != "implementation"}
    ours = {{"bias": "use_bias", "nonlinearity": "activation"}.get(key, key): value for key, value in options.items()}
    source = randomize(getattr(torch.nn, kind)(INPUTS, HIDDEN, **theirs), rng)
    layer = build(lambda rngs: KINDS[kind](INPUTS, HIDDEN, **ours, rngs=rngs), source)
    x = normal(rng, *batch, STEPS, INPUTS) if layer.batch_first else normal(rng, STEPS, *batch, INPUTS)

    def run_source(source, x, *state):
        if lengths is None:
            return source(x, as_state(state))
        packing = torch.nn.utils.rnn
        y, final = source(packing.pack_padded_sequence(x, lengths, layer.batch_first, False), as_state(state))
        return packing.pad_packed_sequence(y, layer.batch_first, total_length=STEPS)[0], final

    inputs = [x, *(random_state(rng, layer, *batch) if given_state else [])]
    assert_trains_alike(source, layer, run_source, lambda m, x, *s: m(x, as_state(s), lengths=lengths), inputs)


@pytest.mark.parametrize(
    ("kind", "options", "lengths"),
    [
        (LSTM, {"num_layers": 2, "bidirectional": True}, [3, 7, 0, 5]),
        (LSTM, {"bidirectional": True, "proj_size": 2}, None),
        (GRU, {"num_layers": 2, "batch_first": False}, [0, 6, 1, 5]),
        (SimpleRNN, {"bidirectional": True, "activation": "relu"}, None),
    ],
)
def test_trains_as_paddle_does(paddle, rng, kind, options, lengths):
    theirs = dict(options)
    theirs["direction"] = "bidirect" if theirs.pop("bidirectional", False) else "forward"
    theirs["time_major"] = not theirs.pop("batch_first", True)
    source = randomize(getattr(paddle.nn, kind.__name__)(INPUTS, HIDDEN, **theirs), rng)
    layer = build(lambda rngs: kind(INPUTS, HIDDEN, **options, rngs=rngs), source)
    x = normal(rng, 4, STEPS, INPUTS) if layer.batch_first else normal(rng, STEPS, 4, INPUTS)
    # From a given state, backward over padding, Paddle's gradients are not those of its own outputs. PyTorch's are.
    state = [] if layer.bidirectional and lengths else random_state(rng, layer, 4)
    assert_trains_alike(
        source,
        layer,
        lambda m, x, *state: m(x, as_state(state), lengths and paddle.to_tensor(lengths)),
        lambda m, x, *state: m(x, as_state(state), lengths=lengths),
        [x, *state],
    )


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_wide_layer_which_multiplies_the_other_way_round(torch, rng, kind):
    source = getattr(torch.nn, kind)(INPUTS, 256, batch_first=True)
    layer = build(lambda rngs: KINDS[kind](INPUTS, 256, rngs=rngs), source)
    assert_trains_alike(source, layer, lambda m, x: m(x), lambda m, x: m(x), [normal(rng, 2, STEPS, INPUTS)])


@pytest.mark.parametrize("bias", [True, False])
def test_gru_that_resets_first_follows_its_equations_in_pytorch(torch, rng, bias):
    def run_source(gru, x, h):
        h, outputs = h[0], []
        w_r, w_z, w_n = gru.weight_hh_l0.chunk(3)
        b_r, b_z, b_n = gru.bias_hh_l0.chunk(3) if bias else (None,) * 3
        linear = torch.nn.functional.linear
        for x_t in x.unbind(1):
            x_r, x_z, x_n = linear(x_t, gru.weight_ih_l0, gru.bias_ih_l0 if bias else None).chunk(3, -1)
            r, z = (x_r + linear(h, w_r, b_r)).sigmoid(), (x_z + linear(h, w_z, b_z)).sigmoid()
            h = z * h + (1 - z) * (x_n + linear(r * h, w_n, b_n)).tanh()
            outputs.append(h)
        return torch.stack(outputs, 1), h[None]

    source = randomize(torch.nn.GRU(INPUTS, HIDDEN, bias=bias), rng)
    layer = build(lambda rngs: GRU(INPUTS, HIDDEN, reset_after=False, use_bias=bias, rngs=rngs), source)
    inputs = [normal(rng, 4, STEPS, INPUTS), *random_state(rng, layer, 4)]
    assert_trains_alike(source, layer, run_source, lambda m, x, h: m(x, h), inputs)


@EVERY_CELL
def test_padding_is_never_read_and_the_tuned_gradient_is_autodiffs(rng, kind, options):
    layer = nnx.eval_shape(lambda: kind(INPUTS, HIDDEN, **options, rngs=nnx.Rngs(0)))
    layer = randomize_flax(layer, rng)
    lengths = np.array([4, 0, 7, 1])
    padding = (np.arange(STEPS) >= lengths[:, None])[..., None]
    x, state = normal(rng, 4, STEPS, INPUTS), random_state(rng, layer, 4)

    def call(layer, x, *state):
        return layer(x, as_state(state), lengths=lengths)

    tuned = outputs_and_gradients(layer, call, [np.where(padding, np.nan, x), *state])
    layer.implementation = "reference"
    assert_close(tuned, outputs_and_gradients(layer, call, [x, *state]))
    (y, final), (_, (d_x, *_)) = tuned
    assert not np.any(y * padding)
    assert not np.any(d_x * padding)
    assert_close([part[:, 1] for part in jax.tree.leaves(final)], [part[:, 1] for part in state], 0)


def test_a_sequence_does_not_depend_on_its_batch_or_on_being_cut_in_two(rng):
    layer, x = LSTM(INPUTS, HIDDEN, num_layers=2, rngs=nnx.Rngs(0)), normal(rng, 4, STEPS, INPUTS)
    y, (h, c) = layer(x, lengths=[6, 7, 2, 5])
    first, state = layer(x[0, :3])
    second, state = layer(x[0, 3:6], state)
    assert_close((np.concatenate([first, second]), state), (y[0, :6], (h[:, 0], c[:, 0])))


def test_dropout_lies_between_layers_only(torch, rng):
    source = randomize(torch.nn.GRU(INPUTS, HIDDEN, 2, dropout=1.0, batch_first=True), rng)
    layer = build(lambda rngs: GRU(INPUTS, HIDDEN, num_layers=2, dropout_rate=1.0, rngs=rngs), source)
    x = normal(rng, 4, STEPS, INPUTS)
    assert_close(layer(x), [part.detach() for part in source(torch.tensor(x))])


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_the_program_does_not_grow_with_the_length(implementation):
    layer = LSTM(INPUTS, HIDDEN, bidirectional=True, implementation=implementation, rngs=nnx.Rngs(0))
    gradient = jax.jit(jax.grad(lambda layer, x: layer(x)[0].sum()))
    short, long = (gradient.lower(layer, jnp.zeros((2, n, INPUTS))).as_text().count("\n") for n in (16, 4096))
    assert short == long


@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (2, 0)])
def test_empty_input(rng, batch, steps):
    layer, state = GRU(INPUTS, HIDDEN, rngs=nnx.Rngs(0)), normal(rng, 1, batch, HIDDEN)
    y, final = layer(jnp.zeros((batch, steps, INPUTS)), state)
    assert y.shape == (batch, steps, HIDDEN)
    np.testing.assert_array_equal(final, state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((2, 7, 4))}, r"`x` must have shape \[batch, steps, input_size=3\].*\(2, 7, 4\)"),
        ({"state": np.zeros((1, 2, 5))}, r"`state` must be the pair \(h, c\)"),
        ({"state": (np.zeros((2, 1, 5)),) * 2}, r"`state\[0\]`.*directions=1, batch=2, width=5\].*\(2, 1, 5\)"),
        ({"lengths": [1, 2, 3]}, r"`lengths` must have shape \[batch=2\].*\(3,\)"),
        ({"lengths": [1.0, 2.0]}, "`lengths` must hold integers"),
        ({"lengths": [1, 8]}, "between 0 and steps=7, but holds 8"),
        ({"lengths": [-1, 2]}, "between 0 and steps=7, but holds -1"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        LSTM(INPUTS, HIDDEN, rngs=nnx.Rngs(0))(**{"x": np.zeros((2, 7, 3))} | arguments)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (GRU, "proj_size", 2),
        (LSTM, "num_layers", 0),
        (LSTM, "implementation", "cudnn"),
        (LSTM, "dropout_rate", 1.5),
        (SimpleRNN, "activation", "gelu"),
    ],
)
def test_wrong_options_are_named(kind, option, value):
    with pytest.raises(ValueError, match=f"`{option}`"):
        kind(INPUTS, HIDDEN, **{option: value}, rngs=nnx.Rngs(0))
