"""bundle.json: what a bundle holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tpufit.data.columns import Column, columns_from_json, columns_to_json
from tpufit.features.spec import FeatureSpec
from tpufit.files import PathLike, damaged, file_checksum, read_manifest, write_json
from tpufit.run_record import RunRecord

BUNDLE_VERSION = 1
BUNDLE_FILE = "bundle.json"
KERAS_FILE = "model.keras"
JAX_PROGRAM_FILE = "model.jax"
JAX_WEIGHTS_FILE = "weights.npz"


@dataclass(frozen=True)
class Bundle:
    """An exported model.

    Attributes:
        checks: The largest relative difference found by each comparison that export made.
        files: The xxh3 checksum of each file.
    """

    path: Path
    inputs: dict[str, Column]
    outputs: dict[str, Column]
    features: FeatureSpec | None
    classes: tuple[str, ...] | None
    checks: dict[str, float]
    files: dict[str, str]

    @classmethod
    def open(cls, path: PathLike) -> Self:
        file = Path(path) / BUNDLE_FILE
        fix = "Make one with: tpufit export RUN BUNDLE"
        manifest = read_manifest(file, "bundle", BUNDLE_VERSION, fix)
        try:
            return cls(
                path=Path(path),
                inputs=columns_from_json(manifest["inputs"]),
                outputs=columns_from_json(manifest["outputs"]),
                features=manifest["features"],
                classes=tuple(manifest["classes"] or ()) or None,
                checks=dict(manifest["checks"]),
                files=dict(manifest["files"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise damaged("bundle", file, f"an entry is missing or wrong ({error})") from error

    def __fspath__(self) -> str:
        return str(self.path)

    def verify(self, *names: str) -> None:
        for name in names:
            path = self.path / name
            if not path.is_file():
                raise damaged("bundle", path, "it is missing")
            if file_checksum(path) != self.files.get(name):
                raise damaged("bundle", path, "it does not match its checksum")


def write_bundle_manifest(
    folder: Path,
    record: RunRecord,
    step: int,
    inputs: Mapping[str, Column],
    outputs: Mapping[str, Column],
    checks: Mapping[str, float],
) -> None:
    manifest = {
        "format": "tpufit-bundle",
        "version": BUNDLE_VERSION,
        "inputs": columns_to_json(inputs),
        "outputs": columns_to_json(outputs),
        "features": record.features,
        "classes": record.classes,
        "step": step,
        "trained_precision": record.precision,
        "checks": checks,
        "files": {path.name: file_checksum(path) for path in sorted(folder.iterdir())},
    }
    write_json(folder / BUNDLE_FILE, manifest)
