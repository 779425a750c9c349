"""The converted model: the Flax module, what users can do to it, and the executor that runs its graphs."""
