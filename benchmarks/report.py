"""Print results as tables."""

from collections.abc import Sequence

from tabulate import tabulate

Row = dict[str, str | float]


def print_table(title: str, rows: Sequence[Row]) -> None:
    cells = [{name.replace("_", " "): _format_cell(value) for name, value in row.items()} for row in rows]
    print(f"\n{title}\n\n{tabulate(cells, 'keys', 'github', disable_numparse=True)}", flush=True)


def _format_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
