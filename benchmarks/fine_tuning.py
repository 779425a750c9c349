"""Prints the step, the wait and the memory of ordinary fine-tuning jobs: `python benchmarks/fine_tuning.py`.

Each contestant has a process of its own, and they take turns. A ratio is the peer's time over ours, so above 1 we are
faster. This process imports no framework, since a child would inherit its peak of memory.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import chart
import trainers
import typer
from jobs import JOBS, Job
from timing import print_table, ratio

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room on the same GPU

_step: trainers.Step
"""That of the contestant whose process this is."""


def _start(make_step: Callable[[], trainers.Step]) -> None:
    global _step
    _step = make_step()
    _step()


def _time_steps() -> list[float]:
    """As in the middle of training. In a virtual machine, the first step after a pause must win its memory back."""
    _step()
    times = []
    for _ in range(2):
        start = time.perf_counter()
        _step()
        times.append(time.perf_counter() - start)
    return times


def _peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def _process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Contestant:
    def __init__(self, processes: contextlib.ExitStack, make_step: Callable[[], trainers.Step]) -> None:
        start = time.perf_counter()
        self._process = processes.enter_context(_process())
        self._process.submit(_start, make_step).result()
        self.wait = time.perf_counter() - start
        """From the start of Python to the end of the first step."""
        self.times: list[float] = []

    def take_turn(self) -> None:
        self.times += self._process.submit(_time_steps).result()

    def peak_gigabytes(self) -> float:
        return self._process.submit(_peak_gigabytes).result()


def _survey(job: Job, scratch: Path) -> tuple[str, float, float]:
    """The checkpoint, the multiplications that a step needs, and the machine's best rate for them."""
    import torch
    from counting import count_multiplications
    from limit import Limit

    checkpoint, limit = job.fetch(scratch), Limit()
    model = trainers.torch_model(job, checkpoint)
    inputs = {name: torch.as_tensor(array) for name, array in job.batch.items()}
    multiplications = count_multiplications(lambda: model(**inputs).loss)
    limit.measure(torch)
    return checkpoint, multiplications, limit.rate


def _peers(job: Job, torch_compile: bool) -> dict[str, list[dict[str, bool]]]:
    """The options of each peer. In half precision PyTorch gets both dtypes, and the faster one counts."""
    dtypes: list[dict[str, bool]] = [{}, {"autocasts": True}] if "dtype" in job.options else [{}]
    peers = {"torch": dtypes}
    if job.is_padded:
        peers["packed"] = [options | {"packs": True} for options in dtypes]
    if torch_compile:
        peers["compiled"] = [options | {"compiles": True} for options in dtypes]
    return peers


def measure(jobs: list[Job], rounds: int, torch_compile: bool) -> list[dict[str, str]]:
    """The jobs differ only in our options, so they share their peers."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as processes:
        with _process() as process:
            checkpoint, multiplications, rate = process.submit(_survey, jobs[0], Path(scratch)).result()
        started: dict[Any, Contestant] = {}

        def in_torch(options: dict[str, bool]) -> Contestant:
            if (key := tuple(options)) not in started:
                make_step = functools.partial(trainers.torch_step, jobs[0], checkpoint, **options)
                started[key] = Contestant(processes, make_step)
            return started[key]

        races = []
        for job in jobs:
            started[job.name] = Contestant(processes, functools.partial(trainers.flax_step, job, checkpoint))
            races.append({peer: list(map(in_torch, each)) for peer, each in _peers(job, torch_compile).items()})
        for _, contestant in itertools.product(range(rounds), started.values()):
            contestant.take_turn()
        limit = multiplications / rate
        return [_row(job, started[job.name], peers, limit) for job, peers in zip(jobs, races, strict=True)]


def _row(job: Job, ours: Contestant, peers: dict[str, list[Contestant]], limit: float) -> dict[str, str]:
    fastest = {peer: min(each, key=lambda one: statistics.median(one.times)) for peer, each in peers.items()}
    ratios = {peer: f"{ratio(contestant.times, ours.times):.2f}" for peer, contestant in fastest.items()}
    eager = fastest["torch"]
    return {
        "Job": job.name,
        "Step, s": f"{statistics.median(ours.times):.2f}",
        "Lower bound, s": "-" if "dtype" in job.options else f"{limit:.2f}",
        "Speed-up over PyTorch": ratios["torch"],
        "Over `torch.compile`": ratios.get("compiled", "-"),
        "Over PyTorch, packed": ratios.get("packed", "-"),
        "Wait, s": f"{ours.wait:.0f}, {eager.wait:.0f}",
        "Memory, GB": f"{ours.peak_gigabytes():.1f}, {eager.peak_gigabytes():.1f}",
    }


def main(
    only: Annotated[str, typer.Option(help="Runs the jobs whose name contains this.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 2,
    torch_compile: Annotated[bool, typer.Option(help="On a CPU it needs a C++ compiler.")] = True,
    chart_path: Annotated[Path | None, typer.Option("--chart", help="Also draws this .svg or .png file.")] = None,
) -> None:
    rows = []
    for _, group in itertools.groupby((job for job in JOBS if only in job.name), key=lambda job: id(job.batch)):
        new = measure(list(group), rounds, torch_compile)
        print(*(" | ".join(row.values()) for row in new), sep="\n", file=sys.stderr)
        rows += new
    if not rows:
        raise SystemExit(f"No job has {only!r} in its name.")
    print("The wait and the memory are ours, and then PyTorch's.")
    print_table(rows)
    if chart_path:
        chart.draw(chart.speedups_in(rows), "this machine", chart_path)


if __name__ == "__main__":
    typer.run(main)
