"""Low-rank adapters (LoRA).

| File | Job |
|---|---|
| `layers.py` | The layers that add a low-rank update to their result |
| `loose.py` | The adapters of weights that no layer holds |
| `targets.py` | Which weights get an adapter |
| `uses.py` | How the graphs use the weights that no layer holds |
| `output_layers.py` | Which layers give the model's outputs, and so get none by default |
| `adding.py` | `add_lora` |
| `merging.py` | `merge_lora`, and the merged copy that every export reads |
| `from_qwix.py` | Reads the adapters and the quantised weights of a model from Qwix |
"""
