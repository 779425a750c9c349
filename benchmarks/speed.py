"""Prints the table of training speed beside PyTorch and stock Flax: `python benchmarks/speed.py`."""

import models
import operators
from comparison import run_command

if __name__ == "__main__":
    run_command([*operators.workloads(), *models.workloads()])
