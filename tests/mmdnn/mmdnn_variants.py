"""Programs that differ from a case by one small edit, which a pass that looked only at operator types would miss.

`python tests/mmdnn/mmdnn_variants.py PYTHON` records Paddle-Lite's outputs for them. PYTHON is a Python 3.7 with
`paddlelite==2.12` and NumPy.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from mmdnn_cases import CASES

from converters.formats import paddle_proto

RECORDED = CASES / "variants.npz"


def _find(block, kind, index):
    return [op for op in block.ops if op.type == kind][index]


def _slot(slots, name):
    return next(slot.variables for slot in slots if slot.name == name)


def setting(kind, index=0, **attributes):
    def edit(block):
        for name, value in attributes.items():
            (attribute,) = (attribute for attribute in _find(block, kind, index).attrs if attribute.name == name)
            if isinstance(value, list):
                attribute.ints[:] = value
            else:
                (field,) = filter(attribute.HasField, ("int", "long", "float", "string"))
                setattr(attribute, field, value)

    return edit


def reversing(kind, index=0):
    return lambda block: _slot(_find(block, kind, index).inputs, "X").reverse()


def swapping(kind, first, second):
    def edit(block):
        a, b = (_slot(_find(block, kind, 0).inputs, name) for name in (first, second))
        a[0], b[0] = b[0], a[0]

    return edit


def reading(kind, index, slot, variable):
    """`variable` is a name, or the type and the index of the operator that computes it."""

    def edit(block):
        name = variable if isinstance(variable, str) else _slot(_find(block, *variable).outputs, "Out")[0]
        _slot(_find(block, kind, index).inputs, slot)[0] = name

    return edit


def dropping(kind):
    def edit(block):
        op = _find(block, kind, 0)
        (source,), (result,) = op.inputs[0].variables, op.outputs[0].variables
        block.ops.remove(op)
        for slot in (slot for other in block.ops for slot in other.inputs):
            slot.variables[:] = [source if name == result else name for name in slot.variables]

    return edit


ATTENTION, GRNNS = {"SearchAttention": 1}, {"GRNN": 2}
MASK = "search_attention_padding_mask"
POOLING = "sequence_topk_avg_pooling"

# The case, the modules that the edited program must become, and the edits.
VARIANTS = {
    "difference": ("unfused_unequal_lengths", ATTENTION, setting("search_seq_arithmetic", op_type=2)),
    "product": ("unfused_unequal_lengths", ATTENTION, setting("search_seq_arithmetic", op_type=3)),
    "streams_swapped": ("unfused_unequal_lengths", {"BidEmbAtt": 1}, swapping("search_seq_arithmetic", "X", "Y")),
    "one_padding_id": ("bid_emb_att", ATTENTION, setting("lookup_table", padding_idx=51)),
    "last_for_maximum": ("bid_emb_att", ATTENTION, setting("sequence_pool", pooltype=b"LAST")),
    "weak_mask": ("bid_emb_att", {}, setting(MASK, mask=-1.0)),
    "pad_id_zero": ("bid_emb_att", {}, setting("search_group_padding", pad_id=0), setting(MASK, pad_id=0)),
    "keys_as_queries": ("bid_emb_att", {}, swapping("search_aligned_mat_mul", "X", "Y")),
    "shared_kernel": ("bid_emb_grnn_att", {"BidEmbGrnnAtt": 1}, reading("search_grnn", 1, "Wh", "grnn_fw.wh")),
    "columns_reversed": ("bid_emb_grnn_att", ATTENTION | GRNNS, reversing("concat", 1)),
    "states_fetched": ("bid_emb_grnn_att", ATTENTION | GRNNS, reading("fetch", 4, "X", ("search_grnn", 1))),
    "topks_unsorted": ("match_conv_topk", {"MatchConvTopk": 1}, setting(POOLING, topks=[3, 1, 4])),
    "convolution_first": ("match_conv_topk", {}, reversing("sequence_concat")),
    "no_relu": ("match_conv_topk", {}, dropping("relu")),
    "row_for_column": ("match_conv_topk", {}, swapping(POOLING, "ROW", "COLUMN")),
    "strides": (
        "unfused_match_conv_topk",
        {},
        setting("var_conv_2d", StrideH=2, StrideW=3),
        reading("fetch", 0, "X", ("var_conv_2d", 0)),
        lambda block: block.ops.remove(_find(block, POOLING, 0)),
    ),
    "pooled_reversed": ("merge_all", {"MergeAll": 1}, reversing("concat", 0)),
    "matches_reversed": ("merge_all", {"MergeAll": 1}, reversing("concat", 1)),
    "both_forward": ("merge_all", GRNNS, dropping("sequence_reverse")),
    "pad_value": ("edge_empty_merge", GRNNS, setting("sequence_pool", pad_value=1.5)),
}


def write(folder, case, *edits, stem="model"):
    program = paddle_proto.parse("ProgramDesc", (CASES / case / f"{stem}.pdmodel").read_bytes())
    for edit in edits:
        edit(program.blocks[0])
    shutil.copyfile(CASES / case / f"{stem}.pdiparams", folder / "model.pdiparams")
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())
    return folder / "model.pdmodel"


def record(python):
    runner, outputs = Path(__file__).parents[2] / "benchmarks" / "paddle_lite.py", {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (case, _, *edits) in VARIANTS.items():
            prefix, results = write(Path(folder), case, *edits).with_suffix(""), Path(folder, "results.npz")
            subprocess.run([python, runner, prefix, CASES / case / "io.npz", results], input=b"", check=True)
            outputs |= {f"{name}.{index}": rows for index, rows in enumerate(np.load(results).values())}
    np.savez_compressed(RECORDED, **outputs)


if __name__ == "__main__":
    record(sys.argv[1])
