"""`export_paddle`: the program that a model was converted from, changed as the model has changed.

| File | Job |
|---|---|
| `records.py` | Notes at conversion which layer holds which tensor |
| `layers.py`, `windows.py` | Compare today's layers with those notes |
| `int8.py` | Adds the rounding of a model from `quantize` |
| `index.py`, `shapes.py` | Find a layer's operations, and the shapes that follow from it |
| `writer.py` | Collects the changes |
| `model/editing.py`, `desc.py`, `pir.py` | Make them in the file of each dialect |
"""
