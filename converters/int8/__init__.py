"""int8: the table of scales, and models that are trained through their rounding."""
