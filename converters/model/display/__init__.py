"""Models and reports as text, for a terminal or a notebook."""
