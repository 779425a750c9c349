"""The one graph type. Its operators have ATen's names and meanings, whichever framework a model came from."""
