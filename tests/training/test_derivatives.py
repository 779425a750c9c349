"""Derivatives and `vmap` inside `forward`. Training through them takes derivatives of derivatives."""

import copy

import jax
import numpy as np
import pytest
from capturing import assert_learns_alike, assert_same, convert, expected, strictly
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

import converters
from converters import ConversionError, load_model

torch = pytest.importorskip("torch")
nn, func, grad = torch.nn, torch.func, torch.autograd.grad


class Field(nn.Module):
    """Runs `function(net, x)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.net = nn.Sequential(*layers or (nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 2)))

    def forward(self, x):
        return self.function(self.net, x)


def field(rng, function, *layers):
    return randomize(Field(function, *layers), rng).eval()


def slope(y, x):
    return grad(y, x, torch.ones_like(y), create_graph=True)[0]


def forces(net, x):
    energy = net(x.requires_grad_()).square().sum()
    return energy, -slope(energy, x)


def burgers(net, points):
    x, t = points[:, :2].clone().requires_grad_(), points[:, 2:].detach()
    t.requires_grad = True
    u = net(torch.cat([x, t], 1))[:, :1]
    u_x = slope(u, x)
    return slope(u, t) + u * u_x - 0.1 * slope(u_x[:, 0], x)


def stress(net, x):
    strain = torch.zeros(3, 3, requires_grad=True)
    hidden = net[0](x.requires_grad_() + x @ strain)
    energy = net[1:](hidden).sum()
    # The second input is computed from the first.
    return *grad(energy, [x, hidden, strain], create_graph=True), grad(energy, x, retain_graph=True)[0]


def late_flag(net, x):
    x = x.detach()
    before = x.sin()
    return slope(net(x.requires_grad_() * before), x)


def same_tensor(net, x):
    """Each of these steps returns its argument itself."""
    x = x.float().requires_grad_()
    first = net(x)
    x = torch.broadcast_tensors(x.float().contiguous(), x * 2)[0]
    mapped = torch.vmap(lambda row: row.sin() * row.float())(x)
    return slope(first.sum() * x.sin(), x), mapped, func.grad(lambda x: (x.sin() * x.float()).sum())(x)


def for_a_weight(net, x):
    return slope(net(x).square().sum(), net[3].weight)


def per_row(net, x):
    def scaled(row, scale):
        return {"y": net(row) * scale, "sum": row.sum()}

    return torch.vmap(scaled, (1, None), out_dims=-1)(x.T, x[0, 0]), torch.vmap(torch.vmap(torch.dot))(x[None], x[None])


def func_grad(net, x):
    gradient, y = func.grad(lambda scale, x: ((y := net(x * scale)).square().sum(), y), (0, 1), has_aux=True)(x[0], x)
    return gradient, y, torch.vmap(func.grad_and_value(lambda row: net(row)[0]))(x)


def func_jvp(net, x):
    y, pull_back = func.vjp(net, x)
    return func.jvp(net, (x,), (x.cos(),)), pull_back(y)


def jacobians(net, x):
    return torch.vmap(func.jacrev(net))(x), func.jacrev(net)(x), func.jacfwd(net)(x[0])


def laplacian(net, x):
    return torch.vmap(func.hessian(lambda row: net(row)[0]))(x).diagonal(dim1=1, dim2=2).sum(1)


def functional(net, x):
    return torch.autograd.functional.jacobian(net, x[0], create_graph=True, vectorize=True)


def spelled_layer_norm(x, shape, weight, bias, eps):
    """PyTorch's own has wrong third derivatives, and a wrong gradient of its `jvp`."""
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


QUICK = [forces, burgers, stress, late_flag, same_tensor, func_grad, func_jvp]
SLOW = [
    pytest.param(function, marks=pytest.mark.slow)
    for function in (per_row, jacobians, for_a_weight, laplacian, functional)
]


@pytest.mark.parametrize("function", QUICK + SLOW)
def test_it_trains_as_in_pytorch_at_another_batch_size(rng, function, monkeypatch):
    source = field(rng, function)
    with strictly():
        model = convert(source, [normal(rng, 1 if function in (forces, func_jvp, per_row) else 4, 3)], "live")
    monkeypatch.setattr(nn.functional, "layer_norm", spelled_layer_norm)
    assert_learns_alike(source, model, normal(rng, 6, 3), tolerance=1e-4)


def test_a_tensor_that_a_module_returns_is_the_one_that_it_got(rng):
    inner = field(rng, lambda net, x: (net(x.requires_grad_()), x))
    source = field(rng, lambda net, x: slope(*net(x)), inner)
    assert_learns_alike(source, convert(source, [normal(rng, 4, 3)], "live"), normal(rng, 6, 3), tolerance=1e-4)


def test_an_input_may_get_its_flag_from_the_caller(rng):
    source, x = field(rng, lambda net, x: slope(net(x), x)), normal(rng, 4, 3)
    with strictly():
        model = load_model(source, x[:1])
    assert_close(model(x), to_numpy(source(torch.tensor(x, requires_grad=True))))


def test_second_derivatives_hold_where_a_value_is_zero():
    def energy(x):
        products = torch.ones(2, 3).scatter_reduce(0, torch.tensor([[0, 1, 1], [0, 1, 0], [0, 0, 1]]), x, "prod")
        return (x.norm(dim=1) + nn.functional.huber_loss(x, torch.zeros(3, 3)) + products.sum()).sin().sum()

    source = Field(lambda net, x: slope(energy(x.requires_grad_()), x), nn.Identity())
    x = np.float32([[0, 0.5, -0.7], [0.3, 0, 0.9], [1.1, -0.2, 0.4]])
    assert_learns_alike(source, convert(source, [x], "live"), x, steps=1)


class Swish(torch.autograd.Function):
    """It saves an input, and `Exp` an output. The factors show that their own backward passes run."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(context, cotangent):
        x, gate = context.saved_tensors
        return 2 * cotangent * (gate + x * x.sigmoid() * (1 - gate))


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(context, cotangent):
        return 3 * cotangent * context.saved_tensors[0]


def test_second_derivatives_pass_through_custom_gradients(rng):
    source = field(rng, lambda net, x: forces(lambda x: Exp.apply(Swish.apply(net(x))), x))
    assert_learns_alike(source, convert(source, [normal(rng, 4, 3)], "live"), normal(rng, 6, 3), tolerance=1e-4)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gru = nn.Conv1d(3, 16, 3, padding=1), nn.BatchNorm1d(16), nn.GRU(16, 16)
        self.attention, self.last = nn.MultiheadAttention(16, 2), nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))

    def forward(self, x):
        x = self.gru(self.norm(self.conv(x.mT)).sin().permute(2, 0, 1))[0]
        return self.last(self.attention(x, x, x)[0])


@pytest.mark.slow
def test_second_derivatives_pass_through_the_fused_layers_in_training(rng, back_end):
    source = field(rng, forces, Mixer())
    model = convert(source, [normal(rng, 2, 5, 3)], "live", implementation=back_end)
    model.train()
    assert_learns_alike(source.train(), model, normal(rng, 4, 6, 3), tolerance=1e-4)


class Forces(nn.Module):
    def forward(self, energy, positions):
        return -grad(energy.sum(), positions, create_graph=self.training)[0]


class Potential(nn.Module):
    """It finds its neighbours by a mask, and leaves the derivative to a module of its own."""

    def __init__(self):
        super().__init__()
        self.radial = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 16), nn.Linear(16, 1))
        self.forces = Forces()

    def forward(self, positions):
        positions.requires_grad_()
        squares = (positions[:, None] - positions[None]).square().sum(-1)
        first, second = torch.where((squares > 0) & (squares < 4))
        distances = (positions[first] - positions[second]).norm(dim=1, keepdim=True)
        energies = positions.new_zeros(positions.shape[0]).index_add(
            0, first, (self.radial(distances) / distances)[:, 0]
        )
        return energies.sum(), self.forces(energies, positions)


@pytest.fixture(scope="module")
def potential():
    rng = np.random.default_rng(0)
    source = randomize(Potential(), rng).eval()
    with strictly():
        return source, convert(source, [normal(rng, 4, 3)], "live")


@pytest.mark.slow
def test_a_potential_trains_on_its_forces_only_in_the_mode_in_which_its_source_does(rng, potential):
    source, model = copy.deepcopy(potential[0]), nnx.clone(potential[1])
    x = normal(rng, 7, 3) * np.float32([1, 1, 0])  # in a plane, so that each distance has a component of zero
    assert_same(source, model, x, tolerance=1e-4)
    assert not any(map(np.any, jax.tree.leaves(nnx.jit(nnx.grad(lambda model: model(x)[1][0, 0]))(model))))
    model.train()
    assert_learns_alike(source.train(), model, x, tolerance=1e-4)


@pytest.mark.slow
def test_the_forces_follow_an_edit_and_an_adapter_and_are_saved(rng, potential, tmp_path):
    source, model = copy.deepcopy(potential[0]), nnx.clone(potential[1])
    source.radial[1], model.radial[1], x = nn.Tanh(), jax.numpy.tanh, normal(rng, 5, 3)
    assert_close(model(x), expected(source, x), 1e-4)

    model.radial[1] = potential[1].radial[1]  # a function cannot be saved
    converters.add_lora(model, rank=1, rngs=nnx.Rngs(0))
    model.radial[0].lora_b[...] += 1
    converters.save_model(model, tmp_path / "saved")
    model = load_model(tmp_path / "saved")
    (_, reported), gradient = nnx.jit(jax.value_and_grad(lambda x, model: model(x), has_aux=True))(x, model)
    assert_close(reported, -gradient, 1e-4)
    assert not np.allclose(reported, expected(potential[0], x)[1], atol=1e-3)


def test_a_derivative_sees_the_same_dropout_as_its_output(rng):
    source = field(rng, forces, nn.Linear(3, 16), nn.Dropout(0.5))
    model, x = convert(source, [normal(rng, 4, 3)], "live"), normal(rng, 4, 3)
    model.train()
    twin = nnx.clone(model)
    first, second = model(x)[1], model(x)[1]
    assert_close(first, -nnx.grad(lambda x, twin: twin(x)[0])(x, twin))
    assert not np.allclose(first, second)


def test_a_dropout_that_is_off_returns_the_tensor_that_it_got(rng):
    def by_dropped(net, x):
        hidden = net[0](x)
        dropped = net[1](hidden)
        return hidden, dropped, slope(dropped.sin() * hidden.cos(), dropped)

    source = field(rng, by_dropped, nn.Linear(3, 16), nn.Dropout(0.5))
    model, x = convert(source, [normal(rng, 4, 3)], "live"), normal(rng, 6, 3)
    assert_learns_alike(source, model, x, tolerance=1e-4)
    model.train()
    hidden, dropped, derivative = model(x)
    assert (dropped == 0).any()
    assert_close(derivative, np.cos(dropped) * np.cos(hidden))


def test_equal_blocks_that_each_take_a_derivative_can_be_called_alone(rng):
    def step(net, x):
        return x + slope(net(x.requires_grad_()).square(), x)

    source, x = nn.Sequential(*(field(rng, step, nn.Linear(3, 4), nn.Tanh()) for _ in range(3))), normal(rng, 4, 3)
    model = load_model(source, x)
    assert_learns_alike(source, model, normal(rng, 6, 3), tolerance=1e-4)
    assert_same(source[2], model[2], x)


@pytest.mark.slow
def test_verify_compares_them(rng, potential):
    x = normal(rng, 4, 3)
    assert converters.verify(potential[0], x, model=potential[1]).ok
    assert converters.verify(field(rng, jacobians, nn.Linear(3, 4), nn.Tanh()), x).ok


def test_written_source_is_refused_by_name(potential, tmp_path):
    with pytest.raises(ConversionError, match=r"cannot be written as Flax source: .*derivative"):
        converters.export_flax(potential[1], tmp_path / "written")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net(x).sum().backward() or x, "`backward` cannot be converted"),
        (lambda net, x: torch.vmap(net, randomness="different")(x), "`vmap` with `randomness='different'`"),
        (lambda net, x: func.jvp(torch.no_grad()(net), (x,), (x,)), "`no_grad` inside `jvp`"),
    ],
)
def test_what_would_differ_is_refused(rng, function, message):
    with pytest.raises(ConversionError, match=message):
        load_model(field(rng, function), normal(rng, 4, 3), dynamic_shapes={})
