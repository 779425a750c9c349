"""Times contestants side by side."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def race(contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Milliseconds per call in each round. The contestants take turns, so that a noisy moment hits all of them."""
    import jax  # `fine_tuning.py` uses this file, and must stay without JAX

    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            time.sleep(0.02)  # lets the last contestant's threads stop spinning
            jax.block_until_ready(run())  # compiles the first time, and warms the caches
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(1e3 * (time.perf_counter() - start))
    return times


def ratio(peer: list[float], ours: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(peer, ours, strict=True))


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """As Markdown. Each row maps the columns' titles to its cells."""
    print("\n| " + " | ".join(rows[0]) + " |\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print("| " + " | ".join(row.values()) + " |")
    print(flush=True)
