"""`load_model`, `from_pretrained` and `load_weights`: the whole way from a source to a Flax module."""
