"""One JAX function for each graph operator, grouped by subject. Importing this package registers them all."""
