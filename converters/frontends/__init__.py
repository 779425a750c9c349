"""From a raw program to a tree of units with graphs."""
