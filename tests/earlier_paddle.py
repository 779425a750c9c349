"""The Paddle model of `earlier.py`."""

import paddle
from paddle import nn


class Mixer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        qkv = self.qkv(x).reshape([0, -1, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
        weights = nn.functional.softmax(paddle.matmul(qkv[0] * 0.5, qkv[1].transpose([0, 1, 3, 2])))
        return self.proj(paddle.matmul(weights, qkv[2]).transpose([0, 2, 1, 3]).reshape([0, -1, 8]))


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mixer, self.standard, self.dropout = Mixer(), nn.MultiHeadAttention(8, 2), nn.Dropout(0.2)

    def forward(self, x):
        return self.dropout(self.standard(x + self.mixer(x)))
