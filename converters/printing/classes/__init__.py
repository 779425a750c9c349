"""Makes one class of all modules of a kind: its constructor, with sizes as arguments, and its methods."""
