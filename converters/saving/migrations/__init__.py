"""Brings what earlier releases stored into today's form, so that no other code has to know about them.

`version_1.py` and `version_2.py` each take a folder of `save_model` one format further. `checkpoints.py` restores an
Orbax checkpoint into a model whose paths have changed.
"""
