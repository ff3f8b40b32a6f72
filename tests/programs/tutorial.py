"""Runs a tutorial cell by cell, with other sizes: tutorial.py FILE EPOCHS=2."""

import sys
import types

import jupytext


def run_cells(path, **sizes):
    names = {"__name__": "__main__"}
    for cell in jupytext.read(path).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
        if "parameters" in cell.metadata.get("tags", []):
            assert sizes.keys() <= names.keys()
            names.update(sizes)
    return types.SimpleNamespace(**names)


if __name__ == "__main__":
    pairs = (argument.split("=") for argument in sys.argv[2:])
    run_cells(sys.argv[1], **{name: int(value) for name, value in pairs})
