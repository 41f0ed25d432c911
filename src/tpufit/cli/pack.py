from pathlib import Path
from typing import Annotated

import typer

import tpufit
from tpufit.cli.reporting import JsonOption, reporting


def pack(
    source: Annotated[Path, typer.Argument(help="A folder of class folders of images.")],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    size: Annotated[str | None, typer.Option(help="Resize to HEIGHTxWIDTH.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a dataset.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Turn raw data into a packed dataset.

    Example: `tpufit pack flowers packed --size 224x224`
    """
    with reporting(as_json) as outcome:
        dataset = tpufit.pack(source, out, size=size, overwrite=overwrite)
        outcome.fields = {"path": out, "examples": len(dataset), "classes": dataset.classes}
        outcome.text = f"Packed {len(dataset):,} examples.\nNext: tpufit train {out} --out run"
