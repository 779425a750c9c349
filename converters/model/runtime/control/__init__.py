"""Loops and branches. They run in Python while they can, and become `scan`, `while_loop` and `cond` under `jit`.

| File | Job |
|---|---|
| `loops.py`, `branches.py` | Choose between Python and JAX's control flow, and build the latter |
| `carry.py`, `bounds.py` | What a compiled loop passes from turn to turn, and how many turns it can take |
| `surroundings.py` | What a block changes outside itself |
| `numbers.py` | Python numbers that come from traced tensors, or that differ from turn to turn |
| `forms.py` | Such numbers, and tensors, as the plain arrays that JAX's control flow takes |
| `operators.py`, `indexing.py`, `lists.py` | The operators that treat those numbers specially |
"""
