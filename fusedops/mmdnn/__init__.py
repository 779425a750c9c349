"""Baidu's MMDNN text matcher: Paddle-Lite's five fused operators, their parts, and the whole model."""

from fusedops.mmdnn.encoders import BidEmbAtt, BidEmbGrnnAtt, BidEmbGrnnAtt2
from fusedops.mmdnn.matching import MatchConvTopk, topk_avg_pooling
from fusedops.mmdnn.merging import MergeAll
from fusedops.mmdnn.model import MMDNN
from fusedops.mmdnn.parts import GRNN, SearchAttention

__all__ = [
    "GRNN",
    "MMDNN",
    "BidEmbAtt",
    "BidEmbGrnnAtt",
    "BidEmbGrnnAtt2",
    "MatchConvTopk",
    "MergeAll",
    "SearchAttention",
    "topk_avg_pooling",
]
