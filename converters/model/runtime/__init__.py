"""Runs graphs in Python while JAX traces."""
