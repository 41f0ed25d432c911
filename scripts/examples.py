"""Execute example notebooks, each in a new kernel and an empty folder."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from children import ROOT, environment
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

SECONDS_A_CELL = 900


def with_exit_checks(cells: list) -> list:
    """A failing `!command` raises nothing, so a cell after each one looks at its exit code."""
    checked = []
    for cell in cells:
        checked.append(cell)
        if cell.cell_type == "code" and any(line[:1] == "!" for line in cell.source.splitlines()):
            allowed = (0, 1) if "may-find-problems" in cell.metadata.get("tags", ()) else (0,)
            checked.append(nbformat.v4.new_code_cell(f"assert _exit_code in {allowed}, _exit_code"))
    return checked


def execute(path: Path, keep: Path | None) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = notebook.cells
    if any(cell.get("outputs") or cell.get("execution_count") for cell in cells):
        sys.exit(f"{path} is stored with outputs. Clear them.")
    notebook.cells = with_exit_checks(cells)
    with tempfile.TemporaryDirectory(prefix="tpufit-example-") as scratch:
        variables = environment(Path(sys.executable).parent, Path(scratch))
        try:
            NotebookClient(notebook, timeout=SECONDS_A_CELL).execute(cwd=scratch, env=variables)
        except CellExecutionError as error:
            printed = [out.get("text", "") for cell in cells for out in cell.get("outputs", ())]
            sys.exit(f"{''.join(printed)}\n{error}\n{path} failed.")
    if keep is not None:
        notebook.cells = cells
        keep.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, keep / path.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all in examples/")
    parser.add_argument("--keep", type=Path, help="write the executed copies to this folder")
    arguments = parser.parse_args()
    for path in arguments.notebooks or sorted((ROOT / "examples").glob("*.ipynb")):
        started = time.monotonic()
        execute(path, arguments.keep)
        print(f"{path.name}: ran in {time.monotonic() - started:.0f} s", flush=True)
