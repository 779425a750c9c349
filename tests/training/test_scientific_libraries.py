"""Patterns from neuraloperator, e3nn and torchvision's detectors, and those libraries where they are installed."""

import jax
import numpy as np
import opt_einsum
import pytest
from capturing import assert_learns_alike, assert_same, convert, skip_with_an_old_exporter, strictly
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, ConversionWarning, load_model

torch = pytest.importorskip("torch")
nn = torch.nn


class Factorized(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.empty(3, 2)), nn.Parameter(torch.empty(2, 5))

    def forward(self, x):
        x = x + torch.linspace(0, 1, x.shape[2] + 1)[:-1]
        planned = opt_einsum.contract_expression("bix,ir->brx", x.shape, self.left.shape)
        return planned(x, self.left), torch.einsum("bix,ir,ro->box", x, self.left, self.right)


def test_a_planned_einsum_and_a_grid_fix_no_size(rng):
    source = randomize(Factorized(), rng)
    with strictly():
        assert_learns_alike(source, convert(source, [normal(rng, 4, 3, 6)], "live"), normal(rng, 7, 3, 9))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*changes the Python attribute `_grid`")
@pytest.mark.parametrize("factorization", [None, "tucker"])
def test_a_fourier_neural_operator_takes_another_batch_and_resolution(rng, factorization):
    models = pytest.importorskip("neuralop.models")
    source = models.FNO((4, 4), 3, 1, hidden_channels=8, n_layers=1, factorization=factorization).eval()
    model = convert(source, [normal(rng, 1, 3, 10, 12)], "live")
    assert_learns_alike(source, model, normal(rng, 5, 3, 14, 16), tolerance=1e-4)


@pytest.mark.slow
def test_an_equivariant_potential_trains_on_its_forces(rng):
    o3, layers, math = (pytest.importorskip(f"e3nn.{name}") for name in ("o3", "nn", "math"))

    class Potential(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = layers.Gate("3x0e", [torch.tanh], "2x0e", [torch.sigmoid], "2x1o")
            self.embedding = o3.Linear("4x0e", "3x0e")
            self.product = o3.FullyConnectedTensorProduct("3x0e", "0e+1o+2e", self.gate.irreps_in, shared_weights=False)
            self.radial = layers.FullyConnectedNet([4, 8, self.product.weight_numel], nn.functional.silu)
            self.readout = o3.FullyConnectedTensorProduct(self.gate.irreps_out, self.gate.irreps_out, "0e")

        def forward(self, kinds, positions, edges):
            vectors = positions.requires_grad_()[edges[0]] - positions[edges[1]]
            basis = math.soft_one_hot_linspace(vectors.norm(dim=1), 0.0, 4.0, 4, basis="smooth_finite", cutoff=True)
            harmonics = o3.spherical_harmonics([0, 1, 2], vectors, normalize=True)
            messages = self.product(self.embedding(kinds)[edges[0]], harmonics, self.radial(basis))
            x = self.gate(messages.new_zeros(kinds.shape[0], messages.shape[1]).index_add(0, edges[1], messages))
            energy = self.readout(x, x).sum()
            return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]

    def molecule(atoms, edges):
        start = rng.integers(atoms, size=edges)
        return (
            normal(rng, atoms, 4),
            normal(rng, atoms, 3),
            np.stack([start, (start + rng.integers(1, atoms, edges)) % atoms]),
        )

    source = Potential().eval()
    with strictly():
        model = convert(source, molecule(5, 9), "live")
    assert_learns_alike(source, model, *molecule(7, 11), tolerance=1e-4)
    assert_same(source, model, *molecule(6, 8), tolerance=1e-4)


class Coder:
    """A script stores such an object beside its modules."""

    def __init__(self, scale: float):
        self.scale = scale

    def decode(self, boxes: torch.Tensor) -> torch.Tensor:
        return boxes * self.scale


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 6))
        self.head, self.coder = nn.Linear(6, 4), Coder(1.5)

    def forward(self, x):
        features = self.backbone(x)
        self.head(features)
        boxes = self.coder.decode(self.head(2 * features))
        boxes = boxes[boxes[:, 0] > 0]
        return boxes if boxes.numel() == 0 else boxes - boxes.min()


def test_each_way_out_of_a_branch_works(rng):
    source, x = randomize(Detector(), rng).eval(), normal(rng, 7, 3)
    with pytest.raises(ConversionError, match=r"`outputs='head'`.*`torch.jit.script`"):
        load_model(source, x)
    assert_close(load_model(torch.jit.script(source))(x), to_numpy(source(torch.tensor(x))))

    with strictly():
        head, inner = load_model(source, x[:1], outputs="head"), load_model(source, x[:2], outputs=["backbone.0"])
    assert_close(nnx.jit(lambda head: head(x))(head), to_numpy(source.head(2 * source.backbone(torch.tensor(x)))))
    assert_close(inner(x), to_numpy(source.backbone[0](torch.tensor(x))))
    assert "forward" not in vars(source)


def test_a_script_is_not_advised_for_code_that_cannot_be_scripted(rng):
    source = Detector()
    source.forward = lambda x: x if x.sum() > 0 else -x
    with pytest.raises(ConversionError, match="branches on a tensor's value") as error:
        load_model(source, normal(rng, 7, 3))
    assert "torch.jit.script" not in str(error.value)


class Resizing(nn.Module):
    def forward(self, image):
        longest = float(image.shape[1] * 8 // torch.sym_min(*image.shape[1:]))
        return image * longest


def test_a_size_that_is_fixed_through_a_minimum_is_announced_and_checked(rng):
    skip_with_an_old_exporter()
    with pytest.warns(ConversionWarning, match="had to fix"):
        model = load_model(nn.Sequential(nn.Conv2d(3, 3, 1), Resizing()), normal(rng, 3, 6, 4))
    with pytest.raises(ConversionError, match="inputs that satisfy"):
        model(normal(rng, 3, 8, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::converters.ConversionWarning")
def test_retinanet_converts_up_to_its_head_and_whole_as_a_script(rng):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0, 2.0),))
    source = detection.RetinaNet(backbone, 3, min_size=32, max_size=48, anchor_generator=anchors).eval()
    for weight in source.head.parameters():
        nn.init.normal_(weight, std=0.12)
    model, script = load_model(source, [torch.rand(3, 32, 40)], outputs="head"), load_model(torch.jit.script(source))

    image, heads = torch.rand(3, 64, 80), []
    source.head.register_forward_hook(lambda module, args, result: heads.append(result))
    detections = jax.tree.map(to_numpy, source([image]))
    assert_close(nnx.jit(lambda model: model([image]))(model), jax.tree.map(to_numpy, heads[0]), 1e-4)
    assert_close(script([image])[1], detections, 1e-4)
