"""report.json: how a run was set up, which epoch it kept, and what it gets wrong."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from tpufit.errors import TpufitError
from tpufit.files import read_manifest, write_json
from tpufit.runs.review import Mistake, Review

NOTES_VERSION = 1
NOTES_FILE = "report.json"


@dataclasses.dataclass(kw_only=True)
class RunNotes:
    """For people, through the report and `compare`. Neither resuming nor export reads them.

    Attributes:
        run: The id in run.json.
        settings: Numbers and short texts, by the names of the job's fields and recipe's options.
        validation: The same text for runs that validate on the same examples.
        validation_by_files: That text as it would be had the dataset's shards no digests.
        kept_epoch: Counted from 1. None before the end, and where a callback or the optimizer
            left weights that are no one epoch's.
        no_review: Why a finished run has no `review`.
    """

    run: str
    settings: dict[str, Any]
    validation: str | None = None
    validation_by_files: str | None = None
    kept_epoch: int | None = None
    review: Review | None = None
    no_review: str | None = None

    @classmethod
    def read(cls, run_dir: Path, run_id: str) -> Self | None:
        """None if they are missing, as in a run of release 0.1.0, or of no use."""
        try:
            fields = read_manifest(run_dir / NOTES_FILE, "run", NOTES_VERSION, "")
            del fields["format"], fields["version"]
            notes = cls(**fields)
            notes.settings = dict(notes.settings)
            if stored := fields["review"]:
                mistakes = [Mistake(**mistake) for mistake in stored["mistakes"]]
                notes.review = Review(**stored | {"mistakes": mistakes})
        except (TpufitError, KeyError, TypeError, ValueError):
            return None
        return notes if notes.run == run_id else None

    def write(self, run_dir: Path) -> None:
        """A file of this name that tpufit did not write is left alone."""
        path = run_dir / NOTES_FILE
        if path.exists() and b'"tpufit-run"' not in path.read_bytes()[:100]:
            raise FileExistsError(f"{path} is not tpufit's")
        header = {"format": "tpufit-run", "version": NOTES_VERSION}
        write_json(path, header | dataclasses.asdict(self))


def epochs_in(history: dict[str, list[Any]]) -> int:
    return max(map(len, history.values()), default=0)


def scores_at(history: dict[str, list[Any]], epoch: int) -> dict[str, float]:
    """The validation scores of an epoch, counted from 1; with no validation, those of training."""
    names = [name for name in history if name.startswith("val_")] or list(history)
    values = {name: history[name][epoch - 1] for name in names if 0 < epoch <= len(history[name])}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def spelt(setting: Any) -> str:
    return f"{setting:,}" if type(setting) is int else str(setting)
