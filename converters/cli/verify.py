"""`fusedops verify`."""

from pathlib import Path
from typing import Annotated

import typer

from converters.cli.terminal import console, literal
from converters.common.errors import ConversionError

_INPUTS = "An .npz with the inputs as in.<name>, and for --recorded the outputs as out.0, out.1 and so on."


def verify(
    source: Annotated[Path, typer.Argument(help="A model file that you trust: its framework will open it.")],
    arrays: Annotated[Path, typer.Argument(help=_INPUTS)],
    recorded: Annotated[bool, typer.Option("--recorded", help="Compare with the .npz, without the framework.")] = False,
    model: Annotated[Path | None, typer.Option(help="A saved model to check, instead of converting anew.")] = None,
    tolerance: Annotated[float | None, typer.Option(min=0, help="Relative; 1e-4 by default.")] = None,
) -> None:
    """Compare a conversion with its source, layer by layer. Exits with 0 if they match, 3 if not, and 1 on an error."""
    import converters
    from converters.loading.weights.sources import as_checkpoint
    from converters.verification import check_tolerance, recordings

    check_tolerance(tolerance)
    converted, given = converters.load_model(model or source), as_checkpoint(arrays)
    inputs = recordings.inputs(given, converted)
    try:
        report = converters.verify(
            source, *inputs, model=converted, recorded=given if recorded else None, tolerance=tolerance
        )
    except (TypeError, ValueError) as error:
        raise ConversionError(f"The model cannot take the inputs in {arrays}: {error}") from error
    verdict, *table = str(report).splitlines()
    for line in table:
        console.print(literal(line), soft_wrap=True)
    console.print(literal(verdict, "bold green" if report.ok else "bold red"))
    raise typer.Exit(0 if report.ok else 3)
