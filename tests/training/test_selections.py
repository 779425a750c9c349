"""Sizes that depend on values: selections by a mask, integer inputs that give sizes, and sparse buffers."""

import jax
import numpy as np
import pytest
from capturing import (
    FROM_THE_DEVICE,
    assert_learns_alike,
    assert_same,
    convert,
    expected,
    skip_with_an_old_exporter,
    strictly,
)
from flax import nnx
from parity import assert_close, normal, randomize

from converters import ConversionError, ConversionWarning, add_lora, flax_source, load_model, save_model

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Net(torch.nn.Module):
    """Runs `function(self, *inputs)`, with some layers to use."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.norm = torch.nn.Linear(4, 3), torch.nn.LayerNorm(4)
        self.table = torch.nn.Embedding(3, 4)

    def forward(self, x, index):
        return self.function(self, x, index)


def net(rng, function):
    return randomize(Net(function), rng).eval()


def rows(rng, count):
    return normal(rng, count, 4), rng.permutation(count) % 3


def reductions(self, x, index):
    y = x[index > 0]
    whole = y.sum(), y.mean(0), y.amax(0), y.min(), (1 + y / 9).prod(0), y.logsumexp(0), (y.softmax(0) * y).sum(0)
    return (
        *whole,
        y.mean(1).sum() / y.shape[0],
        y.T @ y,
        x.masked_select(x > 0).log().sum(),
        y[-1],
        y[1:-2].flatten().sum(),
    )


def layers(self, x, index):
    chosen = index != 1
    y = self.linear(self.norm(x[chosen] + self.table(index[chosen])).relu())
    return F.cross_entropy(y, index[chosen]), F.mse_loss(y, x[chosen][:, :3]), y[y[:, 0] > y[:, 1]].sum(0)


def scatters(self, x, index):
    (places,) = torch.where(index > 0)
    y, to = x[places], index[places]
    joined = torch.cat([y, x[:2], x[index == 0]]) * torch.cat([to, index[:2], index[index == 0] + 5])[:, None]
    largest = x.new_zeros(3, 4).scatter_reduce(0, to[:, None].expand_as(y), y, "amax", include_self=False)
    counts = x.new_zeros(3).index_add(0, to, torch.ones(to.shape[0]))
    counts = counts.scatter_add(0, to, x[:, 0].detach()) + y.flip(1).sum()
    return largest, counts, (joined.cumsum(0) * joined).sum(0), x.index_copy(0, places, y.sin())


def writes(self, x, index):
    y, z = x.clone(), x * 2
    y[index == 1] = self.norm(x[index == 1])
    y[index == 2, 1] += x[index == 2, 0]
    z[z > 0] = z[z > 0].sqrt()
    return y, z, x.masked_scatter((index == 0)[:, None], x[index == 0].cos())


@pytest.mark.parametrize("function", [reductions, layers, scatters, writes])
def test_a_selection_that_ends_in_a_sum_or_a_scatter_runs_under_jit(rng, function):
    if function is not writes:
        skip_with_an_old_exporter()
    source = net(rng, function)
    with strictly():
        assert_learns_alike(source, convert(source, rows(rng, 7), "live"), *rows(rng, 11))


def test_gradients_stay_finite_whatever_the_rows_that_are_left_out_hold(rng):
    def energy(self, x, index):
        distances = x[index > 0].square().sum(1, keepdim=True).sqrt()
        return (self.linear(x[index > 0] / distances) / (1 - distances).abs()).sum()

    source = net(rng, energy)
    model, (x, index) = convert(source, rows(rng, 7), "live"), rows(rng, 6)
    for chosen in (index, 0 * index):
        assert_learns_alike(source, model, x * (chosen > 0)[:, None], chosen, tolerance=1e-4)


def test_rows_of_known_number_fill_a_selection_and_any_other_number_gives_nan(rng):
    def fill(self, x, index):
        y = x.clone()
        y[index == 0] = self.table.weight
        return y, x[index == 0].view(2, 6)

    source = net(rng, fill)
    model = convert(source, rows(rng, 7), "traced")
    assert_learns_alike(source, model, *rows(rng, 9))
    assert all(np.isnan(y).all() for y in nnx.jit(lambda model, *inputs: model(*inputs))(model, *rows(rng, 11)))


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y.flip(0)[0], lambda y: y.var(0), lambda y: (y @ y.T).sum()])
def test_any_other_use_of_a_selection_runs_only_outside_jit(rng, use):
    source, inputs = net(rng, lambda self, x, index: use(x[index > 0])), rows(rng, 7)
    model = convert(source, inputs, "traced")
    assert_close(model(*inputs), expected(source, *inputs))
    with pytest.raises(ConversionError, match=r"`index` in the model .*gives a result whose size depends on"):
        nnx.jit(lambda model: model(*inputs))(model)


def scatter(values, index, nodes, reduce="sum"):
    places = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    zeros = values.new_zeros(nodes, *values.shape[1:])
    if reduce == "sum":
        return zeros.scatter_add_(0, places, values)
    return zeros.scatter_reduce_(0, places, values, reduce, include_self=False)


def perceptron(*widths):
    return torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))


class GraphLayer(torch.nn.Module):
    """As in PyG, it replaces the self-loops, normalises by the degrees, and then attends to its neighbours."""

    def __init__(self):
        super().__init__()
        self.linear, self.score = torch.nn.Linear(4, 4), perceptron(4, 16, 16, 1)

    def forward(self, x, edges, weights):
        nodes, is_kept = x.size(0), edges[0] != edges[1]
        loops = weights.new_ones(nodes)
        loops[edges[0][~is_kept]] = weights[~is_kept]
        weights = torch.cat([weights[is_kept], loops])
        start, end = torch.cat([edges[:, is_kept], torch.arange(nodes).view(1, -1).repeat(2, 1)], dim=1)
        scales = scatter(weights, end, nodes).pow_(-0.5)
        messages = (scales[start] * weights * scales[end]).view(-1, 1) * self.linear(x).index_select(0, start)
        scores = F.leaky_relu(self.score(messages))
        shares = (scores - scatter(scores.detach(), end, nodes, "amax").index_select(0, end)).exp()
        return scatter(shares / scatter(shares, end, nodes)[end] * messages, end, nodes)


class GraphNet(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x, *edges):
        for layer in self.layers:
            x = layer(x, *edges).tanh()
        return x


def graph(rng, nodes, edges):
    """With two self-loops."""
    start = rng.integers(nodes, size=edges)
    pairs = np.stack([start, (start + rng.integers(1, nodes, edges)) % nodes])
    pairs[:, [0, 3]] = [1, 2]
    return normal(rng, nodes, 4), pairs, rng.uniform(0.5, 1.5, edges).astype(np.float32)


@pytest.mark.slow
def test_a_graph_network_trains_with_adapters_and_is_saved(rng, tmp_path):
    source = randomize(GraphNet(GraphLayer(), GraphLayer()), rng).eval()
    with strictly():
        model = convert(source, graph(rng, 6, 9), "live", remat=True)
        assert_learns_alike(source, model, *graph(rng, 7, 13))
    add_lora(model, rank=1, rngs=nnx.Rngs(0))
    save_model(model, tmp_path / "saved")
    assert_same(source, load_model(tmp_path / "saved"), *graph(rng, 5, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "has_weights"), [("GCN", False), ("GCN", True), ("GAT", False), ("GAT", True), ("GATv2", False)]
)
def test_the_layers_of_pyg(rng, kind, has_weights):
    layer = getattr(pytest.importorskip("torch_geometric.nn"), f"{kind}Conv")
    options = {} if kind == "GCN" else {"heads": 2, "concat": False, "edge_dim": 1 if has_weights else None}
    source = randomize(GraphNet(layer(4, 5, **options), layer(5, 3, **options)), rng).eval()
    with strictly():
        model = convert(source, graph(rng, 6, 9)[: 2 + has_weights], "live")
        assert_learns_alike(source, model, *graph(rng, 7, 13)[: 2 + has_weights])


def pooled(self, x, index):
    return scatter(self.linear(x), index, int(index.max()) + 1)


def test_only_the_size_that_is_read_is_fixed(rng):
    source = net(rng, pooled)
    with pytest.warns(ConversionWarning, match="values of `index`, so the conversion had to fix"):
        model = convert(source, rows(rng, 7), "live")
    x, index = rows(rng, 11)
    assert_learns_alike(source, model, x, index)
    with pytest.raises(ConversionError, match=r"sizes\(index\) == 2"):
        model(x, index % 2)
    with pytest.raises(FROM_THE_DEVICE, match=r"sizes\(index\) == 2"):
        jax.block_until_ready(nnx.jit(nnx.grad(lambda model, index: model(x, index).sum()))(model, index % 2))


def test_sizes_that_the_exporter_can_follow_are_fixed_only_under_jit(rng):
    def parts(self, x, index):
        sums = [part.sum(0) for part in self.linear(x).split(index.tolist())]
        return torch.stack(sums), x[:2].repeat_interleave(index, 0).sum(0)

    source, x = net(rng, parts), normal(rng, 7, 4)
    with pytest.warns(ConversionWarning, match="values of `index`, so under `jit` the conversion had to fix"):
        model = convert(source, (x, np.array([3, 4])), "live")
    assert_learns_alike(source, model, x, np.array([3, 4]))
    assert_close(model(x, np.array([5, 2])), expected(source, x, np.array([5, 2])))
    with pytest.raises(FROM_THE_DEVICE, match="fixed under `jit`"):
        assert_same(source, model, x, np.array([5, 2]))


def test_a_number_that_is_no_size_is_not_fixed(rng):
    source = net(rng, lambda self, x, index: self.linear(x) * index[0].item())
    with strictly():
        assert_same(
            source, convert(source, (normal(rng, 7, 4), np.array([3, 4])), "live"), normal(rng, 5, 4), np.array([6, 1])
        )


def test_a_branch_on_an_integer_input_is_still_refused(rng):
    with pytest.raises(ConversionError, match="branches on a tensor's value"):
        convert(net(rng, lambda self, x, index: x if index.max() > 1 else -x), rows(rng, 7), "live")


def test_a_fixed_batch_gets_its_warning_even_if_the_code_reads_values(rng):
    source = net(rng, lambda self, x, index: torch.stack(list(x)) * x[x > 0].sum())
    with pytest.warns(ConversionWarning, match=r"had to fix `x.shape\[0\]` at 7"):
        convert(source, rows(rng, 7), "live")


def test_a_check_of_values_raises_from_the_compiled_program_and_is_written(rng):
    skip_with_an_old_exporter()

    def checked(self, x, index):
        torch._check_tensor_all(index < 3)
        return self.linear(x) * index[:, None]

    source, (x, index) = net(rng, checked), rows(rng, 7)
    with strictly():
        model = convert(source, (x, index), "live")
        assert_same(source, model, x, index)
    with pytest.raises(FROM_THE_DEVICE, match="own code refuses this input"):
        jax.block_until_ready(nnx.jit(lambda model, index: model(x, index))(model, index + 1))

    names = {}
    exec(flax_source(model), names)
    written = names["Net"](rngs=nnx.Rngs(0))
    assert_close(nnx.jit(lambda written, index: written(x, index))(written, index), written(x, index))
    with pytest.raises(AssertionError):
        written(x, index + 1)


class Propagation(torch.nn.Module):
    def forward(self, x, adjacency):
        return torch.spmm(adjacency, x)


class Sparse(torch.nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.linear, self.propagation = torch.nn.Linear(4, 3), Propagation()
        self.register_buffer("adjacency", matrix.to_sparse())
        self.compressed = matrix.to_sparse_csr()

    def forward(self, x):
        y = torch.sparse.mm(self.adjacency, self.linear(x.T))
        others = self.compressed @ x.T, x @ self.adjacency.t(), self.adjacency.to_dense().sum(1) * y[:, 0]
        return self.adjacency.t() @ y, self.propagation(x.T, self.adjacency), *others


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_buffer_stays_sparse(rng, tmp_path):
    matrix = normal(rng, 5, 6) * (rng.random((5, 6)) < 0.3)
    source = Sparse(torch.tensor(matrix)).eval()
    with strictly():
        model = convert(source, [normal(rng, 4, 6)], "live")
    assert source.adjacency.is_sparse
    assert model.adjacency.entries.shape == (np.count_nonzero(matrix),)
    source.compressed = source.compressed.to_sparse_coo()  # PyTorch cannot copy the other kind
    assert_learns_alike(source, model, normal(rng, 4, 6))
    save_model(model, tmp_path / "saved")
    assert_same(source, load_model(tmp_path / "saved"), normal(rng, 4, 6))
