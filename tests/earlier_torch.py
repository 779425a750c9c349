"""The PyTorch models of `earlier.py`."""

import torch
from torch import nn
from torch.nn import functional


def heads(x):
    return x.reshape(x.shape[0], x.shape[1], 2, 4).transpose(1, 2)


def attend(q, k, v):
    return functional.scaled_dot_product_attention(heads(q), heads(k), heads(v)).transpose(1, 2).flatten(2)


class Packed(nn.Module):
    """As in timm."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        weights = (q * 0.5 @ k.transpose(-2, -1)).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).reshape(batch, length, 8))


class Reordered(nn.Module):
    """Only the code tells which part of the weight is for the queries."""

    def __init__(self):
        super().__init__()
        self.packed = nn.Linear(8, 24, bias=False)

    def forward(self, x):
        v, q, k = self.packed(x).chunk(3, -1)
        return attend(q, k, v)


class Twice(nn.Module):
    """Two attentions, one as in diffusers, and one whose names and order mislead."""

    def __init__(self):
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(8, 8) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(8, 8)])
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = x + self.to_out[0](attend(self.to_q(x), self.to_k(x), self.to_v(x)))
        return attend(self.value(x), self.query(x), self.key(x))


class Modulate(nn.Module):
    """It reads its arguments in another order than it takes them."""

    def forward(self, x, pair, gain=2.0):
        return pair[1].tanh() * pair[0].sigmoid() + x * gain


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.modulate = Packed(), Reordered(), Twice(), Modulate()

    def forward(self, x):
        first = self.first(x)
        return self.modulate(self.third(first), (self.second(x), first))


class FunctionalNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))
        self.register_buffer("running_mean", torch.zeros(5))
        self.register_buffer("running_var", torch.ones(5))

    def forward(self, x):
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)


class Noisy(nn.Module):
    """Its noise, its attention's dropout and `extra` show only in training."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.3, batch_first=True)
        self.norm, self.extra = FunctionalNorm(), nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))

    def forward(self, x):
        x = self.norm(self.attention(x, x, x)[0])
        return x + self.extra(x) + 1e-3 * torch.randn_like(x) if self.training else x


class Functional(nn.Module):
    """It uses its weights through functions, in modules that also do other things."""

    def __init__(self):
        super().__init__()
        self.in_weight, self.in_bias = nn.Parameter(torch.ones(24, 8)), nn.Parameter(torch.ones(24))
        self.norms = nn.ParameterDict({name: torch.ones(5) for name in "abcd"})
        for name in ("first_mean", "first_var", "second_mean", "second_var"):
            self.register_buffer(name, torch.ones(5))
        self.cell = nn.ParameterList(torch.ones(shape) for shape in [(24, 8), (24, 8), 24, 24])
        self.same, self.dropout = nn.Identity(), nn.Dropout(0.3)

    def forward(self, x):
        k, v, q = (functional.linear(x, self.in_weight[at : at + 8], self.in_bias[at : at + 8]) for at in (0, 8, 16))
        weights = self.dropout((self.same(heads(q)) @ heads(k).transpose(2, 3) / 2).softmax(-1))
        x = (weights @ heads(v)).transpose(1, 2).flatten(2) * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8])
        x = torch.gru(x, x.new_zeros(1, x.shape[0], 8), list(self.cell), True, 1, 0.0, self.training, False, True)[0]
        x = functional.batch_norm(x, self.second_mean, self.second_var, self.norms.d, self.norms.a, self.training)
        return functional.batch_norm(
            x.tanh(), self.first_mean, self.first_var, self.norms.b, self.norms.c, self.training
        )


class Gate(nn.Module):
    def forward(self, x, gate):
        return x * gate.sigmoid()


class Shared(nn.Module):
    """As in BART, the layer that has the table's first name is never called."""

    def __init__(self):
        super().__init__()
        self.shared, self.tokens, self.head = nn.Embedding(7, 8), nn.Embedding(7, 8), nn.Linear(8, 7, bias=False)
        self.tokens.weight = self.head.weight = self.shared.weight
        self.gate = Gate()

    def forward(self, x):
        return self.head(self.gate(x, x) + self.tokens(x[..., :7].argmax(-1)))


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.ones(5, dtype=torch.cfloat))
        self.mix = nn.Linear(5, 6, dtype=torch.cfloat)
        self.conv = nn.Conv1d(5, 4, 3, stride=2, padding=1, dtype=torch.cfloat)

    def forward(self, x):
        y = self.conv(self.mix(torch.fft.rfft(x) * self.filter))
        return y.real + 2 * y.imag


class Half(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 6), nn.Dropout(0.25), nn.Linear(6, 4)).bfloat16()

    def forward(self, x):
        return self.layers(x.to(self.layers[0].weight.dtype))


MODELS = dict.fromkeys(["attention", "adapted", "traced"], Attention)
MODELS |= {
    "unpacked": Twice,
    "functional": lambda: nn.Sequential(Functional()),
    "shared": Shared,
    "noisy": Noisy,
    "complex": Complex,
    "half": Half,
}
