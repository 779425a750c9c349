"""Reports that are tables: plain text in a terminal, HTML in a notebook."""

import html
from collections.abc import Sequence

from converters.common.errors import printable


class Tabular:
    """A subclass gives a caption and rows, the first of which is the heading. Every cell stays text."""

    def _table(self) -> tuple[str, Sequence[Sequence[str]]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        caption, rows = self._table()
        rows = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([printable(caption), *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> str:
            inner = (f'<{tag} style="text-align: left">{html.escape(printable(cell))}</{tag}>' for cell in row)
            return f"<tr>{''.join(inner)}</tr>"

        caption, (heading, *rows) = self._table()
        body = "".join(cells("td", row) for row in rows)
        table = f"<table><thead>{cells('th', heading)}</thead><tbody>{body}</tbody></table>"
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(printable(caption))}</p>{table}</div>'
