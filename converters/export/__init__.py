"""The ways out of Flax."""
