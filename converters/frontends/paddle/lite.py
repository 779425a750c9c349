"""Undoes what Paddle-Lite's optimizer does to a program: it reuses variables, and fuses MMDNN's operators.

A fused operator is defined as the operators that it replaces, so it is spelled out with those here. One pass then
serves the fused and the unfused file.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from converters.common.errors import ConversionError, printable
from converters.formats.paddle_int16 import COPIES
from converters.formats.paddle_program import Operation, Program, Variable, shortest
from converters.frontends.paddle.control import OPTIMIZED_BLOCKS
from converters.frontends.paddle.rules import rule_for
from converters.graph.builder import fresh
from fusedops.mmdnn.encoders import XPU_PADDING_ID
from fusedops.mmdnn.parts import XPU_SCALE

_KERNEL_CHOICE = ("kernel_summary", "__@kernel_type_attr@__")
_MATRIX = Variable((None, None), "float32")
_KEEPS_RANK = re.compile(
    r"__xpu__mmdnn_\w+|search_\w+|sequence_(concat|pool|reverse|softmax|topk_avg_pooling)|match_matrix_tensor"
    r"|var_conv_2d|lookup_table|concat|split|fc|mul|matmul(_v2)?|elementwise_\w+|softmax|scale|dropout|layer_norm"
    r"|(leaky_)?relu|gelu|sigmoid|softsign|tanh"
)


class _Writer:
    """Collects operations. `w.relu(X=name)` adds one, and returns the name of its result."""

    def __init__(self, program: Program) -> None:
        self.operations: list[Operation] = []
        self.variables = dict(program.variables)

    def __getattr__(self, kind: str) -> Callable[..., str]:
        def add(attributes: dict[str, Any] | None = None, /, **inputs: str | Sequence[str]) -> str:
            slots: Any = {slot: (names,) if isinstance(names, str) else tuple(names) for slot, names in inputs.items()}
            self.operations.append(Operation(kind, slots, {"Out": (result := fresh(),)}, attributes or {}))
            self.variables[result] = _MATRIX
            return result

        return add

    def pool(self, kind: str, x: str) -> str:
        return self.sequence_pool({"pooltype": kind}, X=x)

    def side_by_side(self, *parts: str) -> str:
        return self.concat({"axis": 1}, X=parts)


Given = dict[str, Any]
"""A fused operator's attributes, and the variable or the variables in each of its slots."""


def _embed(w: _Writer, op: Given, padding_id: int) -> tuple[str, str]:
    first, second = (w.lookup_table({"padding_idx": padding_id}, W=op["emb_tbl"], Ids=op[i]) for i in ("id0", "id1"))
    return first, w.search_seq_arithmetic({"op_type": 1}, X=first, Y=second)


def _attend(w: _Writer, op: Given, x: str) -> str:
    scales = {"alpha0": shortest(XPU_SCALE), "alpha1": 1.0}
    return w.pool("MAX", w.search_attention(scales, X=x, W=op["att_fc_w"], b=op["att_fc_b"]))


def _both_ways(w: _Writer, op: Given, x: str) -> tuple[str, str]:
    forward = w.search_grnn(X=x, Wi=op["grnn_fw_wi"], Wh=op["grnn_fw_wh"])
    return forward, w.search_grnn(X=w.sequence_reverse(X=x), Wi=op["grnn_rv_wi"], Wh=op["grnn_rv_wh"])


def _bid_emb_att(w: _Writer, op: Given) -> dict[str, str]:
    _, embedded = _embed(w, op, -1)
    return {"att_pool_out": _attend(w, op, embedded), "emb_fw_out": embedded}


def _bid_emb_grnn_att(w: _Writer, op: Given) -> dict[str, str]:
    first, embedded = _embed(w, op, w.variables[op["emb_tbl"][0]].shape[0] + XPU_PADDING_ID)  # type: ignore[operator]
    forward, backward = _both_ways(w, op, embedded)
    states = w.side_by_side(forward, w.sequence_reverse(X=backward))
    return {
        "emb0_out": first,
        "grnn_fw_pool_out": w.pool("LAST", forward),
        "grnn_rv_pool_out": w.pool("LAST", backward),
        "att_pool_out": _attend(w, op, states),
        "concat_3in1_out": w.side_by_side(embedded, states),
        "emb_fw_out": embedded,
    }


def _match_conv_topk(w: _Writer, op: Given) -> dict[str, str]:
    x, y, channels = op["input_x"], op["input_y"], w.variables[op["conv_w"][0]].shape[0]
    matched = w.relu(X=w.match_matrix_tensor({"dim_t": op["dim_t"]}, X=x, Y=y, W=op["input_w"]))
    sizes = {"InputChannel": op["dim_t"], "OutputChannel": channels, "KernelH": 5, "KernelW": 5}
    images = w.sequence_concat(X=[matched, w.relu(X=w.var_conv_2d(sizes, X=matched, W=op["conv_w"]))])
    pooling = {"channel_num": op["channel_num"], "topks": op["topks"]}
    return {"topk_out": w.sequence_topk_avg_pooling(pooling, X=images, ROW=x, COLUMN=y)}


def _merge_all(w: _Writer, op: Given) -> dict[str, str]:
    def dense(name: str, *parts: str) -> str:
        return w.search_fc(X=w.side_by_side(*parts) if parts[1:] else parts, W=op[f"{name}_w"], b=op[f"{name}_b"])

    finals = [w.pool("LAST", states) for states in _both_ways(w, op, w.side_by_side(*op["concat_topk_x"]))]
    return {"out": dense("fc2", w.relu(X=dense("fc1", *finals, w.relu(X=dense("fc0", *op["concat_7in1_x"])))))}


def _search_attention(w: _Writer, op: Given) -> dict[str, str]:
    scales = {name: op[name] for name in ("alpha0", "alpha1")}  # the XPU masks by the lengths, whatever `pad_id` is
    return {"Out": w.search_attention(scales, X=op["X"], W=op["W"], b=op["b"])}


_FUSED = {
    "__xpu__mmdnn_bid_emb_att": _bid_emb_att,
    "__xpu__mmdnn_bid_emb_grnn_att": _bid_emb_grnn_att,
    "__xpu__mmdnn_bid_emb_grnn_att2": _bid_emb_grnn_att,
    "__xpu__mmdnn_match_conv_topk": _match_conv_topk,
    "__xpu__mmdnn_merge_all": _merge_all,
    "__xpu__mmdnn_search_attention": _search_attention,
    "__xpu__mmdnn_search_attention2": _search_attention,  # encoding has transposed its weight into the same layout
}


def _spell_out(w: _Writer, op: Operation) -> None:
    try:
        results = _FUSED[op.type](w, {**op.attributes, **op.inputs})  # type: ignore[dict-item]
        named = [(results[str(slot)], names) for slot, names in op.outputs.items()]
    except KeyError as error:
        raise ConversionError(
            printable(f"The operator {op.type} is malformed: {error} is missing or invalid.")
        ) from None
    w.operations += [Operation(COPIES[0], {"Input": (result,)}, {"Out": names}, {}) for result, names in named]


def _declaration(op: Operation, own: Variable | None, variables: dict[str, Variable]) -> Variable | None:
    """Of a result of `op`, or None if it is lost. A reused name is declared as just one of the values that it holds."""
    operands = [variables[name] for names in op.inputs.values() for name in names if name in variables]
    if op.type in COPIES:
        return operands[0]
    if own is not None:
        return own
    are_matrices = all(len(operand.shape) == 2 or operand.is_stored for operand in operands)
    return _MATRIX if are_matrices and _KEEPS_RANK.fullmatch(op.type) else None


def restore(program: Program) -> Program:
    """`program` without fused operators, and with a variable of its own for each result."""
    if not any(op.type in (*COPIES, *_FUSED) or _KERNEL_CHOICE[1] in op.attributes for op in program.operations):
        return program
    if any(op.blocks for op in program.operations):
        raise ConversionError(OPTIMIZED_BLOCKS)
    w, current, lost = _Writer(program), dict[str, str](), dict[str, str]()
    written = [name for op in program.operations for names in op.outputs.values() for name in names]
    for op in program.operations:
        inputs = {slot: tuple(current.get(name, name) for name in names) for slot, names in op.inputs.items()}
        attributes = {name: value for name, value in op.attributes.items() if name not in _KERNEL_CHOICE}
        op = dataclasses.replace(op, inputs=inputs, attributes=attributes)
        causes = [lost[name] for names in inputs.values() for name in names if name in lost]
        if causes and op.type not in COPIES:
            raise ConversionError(
                f"Paddle-Lite's optimizer has dropped the shape of a result of {printable(causes[0])}. Load the "
                "program that was given to the optimizer."
            )
        for name in (name for names in op.outputs.values() for name in names):
            own = program.variables.get(name) if written.count(name) == 1 else None
            current[name] = name if name in program.weights else fresh(name)
            declared = _declaration(op, own, w.variables)
            w.variables[current[name]] = declared or _MATRIX
            if causes or (declared is None and rule_for(op)):  # an operator without a rule has its own error
                lost[current[name]] = causes[0] if causes else op.type
        op = dataclasses.replace(
            op, outputs={slot: tuple(map(current.__getitem__, names)) for slot, names in op.outputs.items()}
        )
        if op.type in _FUSED:
            _spell_out(w, op)
        else:
            w.operations.append(op)
    outputs = tuple(current.get(name, name) for name in program.outputs)
    return dataclasses.replace(program, outputs=outputs, operations=tuple(w.operations), variables=w.variables)
