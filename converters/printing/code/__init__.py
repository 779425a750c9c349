"""Turns one lowered graph into the statements of a method."""
