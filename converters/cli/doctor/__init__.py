"""`fusedops doctor`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from converters.cli.terminal import console, literal
from converters.common.errors import ConversionError


def doctor(
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")] = None,
    quick: Annotated[bool, typer.Option(help="Use short sequences, which says little about speed.")] = False,
) -> None:
    """Check each back end against the reference on this machine, and time it. Exits with 3 on a mismatch."""
    from converters.cli.doctor import checks

    machine = checks.describe_machine()
    for name, value in machine.items():
        console.print(literal(f"{name}: {value}"))
    with console.status("Checking") as status:
        results: list[checks.Result] = []
        for case in checks.cases(quick):
            status.update(f"Checking {case.name}")
            results += checks.run(case)

    table = Table("Case", "Back end", "Result", "Error", "Step, ms", "Automatic", box=None)
    for result in results:
        if result.outcome != "unavailable":
            error, time = (
                "" if x is None else f"{x:{spec}}" for x, spec in ((result.error, ".0e"), (result.step_ms, ".1f"))
            )
            cells = result.case, result.implementation, result.outcome, error, time, "yes" * result.is_automatic
            table.add_row(*map(literal, cells), style="" if result.outcome == "ok" else "red")
    console.print(table)
    for note in dict.fromkeys(result.note for result in results if result.note):
        console.print(literal(note, "dim"), soft_wrap=True)

    is_sound = all(result.outcome in ("ok", "unavailable") for result in results)
    if json_file is not None:
        report = {"ok": is_sound, "machine": machine, "results": [result._asdict() for result in results]}
        try:
            json_file.expanduser().write_text(json.dumps(report, indent=2) + "\n", "utf-8")
        except OSError as error:
            raise ConversionError(f"Cannot write {json_file}: {error.strerror}.") from error
    console.print("All back ends agree with the reference." if is_sound else "A back end is wrong on this machine.")
    raise typer.Exit(0 if is_sound else 3)
