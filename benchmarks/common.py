"""What the benchmarks share: flags, and tables. Imports no framework at the top."""

import argparse
from collections.abc import Iterable, Sequence


def default_device() -> str:
    import minifw  # not at the top, which PyTorch's workers run too

    return "cuda" if minifw.cuda.is_available() else "cpu"


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if minifw can use it")
    add("--miniature", action="store_true", help="sizes too small to time, to check the benchmark")
    add("--rounds", type=positive(int), default=5, help="the figure is the median round")
    return parser


def positive(kind: type):
    def positive_number(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Short rows are filled with empty cells."""
    table = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in table)
