import csv
from pathlib import Path
from typing import Annotated

import typer

import tpufit
from tpufit.cli.reporting import JsonOption, reporting


def predict(
    bundle: Annotated[Path, typer.Argument(help="An exported bundle.")],
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A file or a folder.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("submission.csv"),
    as_json: JsonOption = False,
) -> None:
    """Predict for raw files, and write each one's stem and class name.

    Example: `tpufit predict bundle photos/ --out submission.csv`
    """
    with reporting(as_json) as outcome:
        predictor = tpufit.Predictor(bundle)
        files = predictor.raw_files([source])
        indices = predictor.predict(files).argmax(-1)
        labels = [predictor.classes[index] if predictor.classes else index for index in indices]
        with out.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["id", "label"])
            writer.writerows(zip(files.ids, labels, strict=True))
        outcome.fields = {"path": out, "rows": len(labels)}
        outcome.text = f"Wrote {len(labels):,} predictions to {out}."
