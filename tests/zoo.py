"""Small PyTorch models for the tests. Importing this needs torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width, momentum=0.3)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn(self.conv(self.relu(x.clone())))
        y += x
        return self.relu(y)


class ConvNet(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=1, padding_mode="reflect")
        self.blocks = nn.Sequential(Block(4), Block(4))
        self.up = nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1)
        self.norm, self.pool = nn.GroupNorm(2, 6), nn.AdaptiveAvgPool2d((2, 1))
        self.drop, self.fc = nn.Dropout(dropout), nn.Linear(12, 5)

    def forward(self, x):
        x = self.pool(self.norm(self.up(self.blocks(F.max_pool2d(self.stem(x), 2)))))
        return self.fc(self.drop(x.view(x.size(0), -1)))


class Tagger(nn.Module):
    """Its output layer is tied to its embedding, and one of its layers is called twice."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6, padding_idx=2)
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn = nn.GRU(8, 7), nn.RNN(7, 6, nonlinearity="relu", batch_first=True)
        self.mix, self.norm, self.head = nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 11)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x, (_, c) = self.lstm(self.embed(ids))
        x, h = self.gru(x.transpose(0, 1))
        x = self.rnn(x.transpose(0, 1))[0]
        return self.head(self.norm(self.mix(self.mix(x).tanh()))), c, h


class Attends(nn.Module):
    def __init__(self, need_weights=True, **options):
        super().__init__()
        self.attention, self.need_weights = nn.MultiheadAttention(12, 3, **options), need_weights

    def forward(self, value, padding, query, mask, key):
        y, weights = self.attention(query, key, value, padding, self.need_weights, mask)
        return [y] if weights is None else [y, weights]


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, **options):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 10, dropout, batch_first=True, **options), 2
        )

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


class HandWritten(nn.Module):
    """Attention as BERT spells it. Each `flaw` makes it something else."""

    def __init__(self, flaw="", packed=False, fused=False):
        super().__init__()
        self.flaw, self.packed, self.fused = flaw, packed, fused
        self.qkv = nn.Linear(12, 36) if packed else None
        self.query, self.key, self.value = (None if packed else nn.Linear(12, 12) for _ in range(3))
        self.drop, self.out = nn.Dropout(0.0), nn.Linear(12, 12)

    def heads(self, x):
        if self.flaw == "interleaved heads":
            return x.view(x.size(0), x.size(1), 4, 3).permute(0, 3, 1, 2)
        return x.view(x.size(0), x.size(1), 3, 4).transpose(1, 2)

    def forward(self, x, mask):
        q, k, v = map(
            self.heads, self.qkv(x).chunk(3, -1) if self.packed else (self.query(x), self.key(x), self.value(x))
        )
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3 if self.flaw == "scale" else None)
        else:
            scores = q @ k.transpose(-1, -2) / math.sqrt(12 if self.flaw == "scale" else 4) + mask
            y = self.drop(scores.softmax(-2 if self.flaw == "axis" else -1)) @ v
        return self.out((y if self.flaw == "joined wrongly" else y.transpose(1, 2)).reshape(x.shape))


class Pair(NamedTuple):
    total: Tensor
    parts: list[Tensor]


class Nested(nn.Module):
    def forward(self, batch, scale=2.0, *, shift=None):
        total = (batch["x"] + batch["rest"][0]) * scale + (0 if shift is None else shift)
        return {"pair": Pair(total, [total.sum(0), total.sum(1)]), "nothing": None}


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state, self.steps = nn.GRUCell(3, 4), torch.zeros(0), 0

    def forward(self, x, gain: float = 1.0):
        if self.state.numel() == 0:
            self.state = torch.zeros(x.size(0), 4)
        if x.size(1) != 3:
            raise ValueError(f"expected 3 features, got {x.size(1)}")
        self.state = self.cell(x * gain, self.state)
        return self.state

    @torch.jit.export
    def reset(self):
        self.state = torch.zeros(0)

    @torch.jit.export
    def run(self, xs):
        self.reset()
        return torch.stack([self.forward(xs[step], 1.0) for step in range(xs.size(0))])


class Function(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)
