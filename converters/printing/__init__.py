"""Writes a converted model as Flax source.

| File | Job |
|---|---|
| `exporting.py` | `flax_source` and `export_flax`, which run the steps below in order |
| `parts.py` | Decides whether each module becomes a class, a list or a function |
| `lowering/` | Finds the types of values, and rewrites each graph until its nodes are expressions of JAX |
| `code/` | Turns such a graph into statements, and names its values |
| `classes/` | Makes one class of all modules of a kind, with sizes as its arguments |
| `formatting.py` | Adds the imports, and has ruff lay out the text |
| `weights.py` | Writes and reads the weights. A written model imports only this file from here. |
| `syntax.py` | Builds Python's syntax trees for all of them |
"""
