"""A dataset written in pieces, by processes that share only a folder or a bucket.

Whoever writes a piece stores its shards and then a receipt. Shards are named by their content
and appear whole, so two processes may write the same piece. The manifest joins the receipts.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tpufit.errors import TpufitError
from tpufit.features.spec import FeatureSpec
from tpufit.files import explaining_os_errors, write_json
from tpufit.storage import transfers
from tpufit.storage.bucket_path import BucketPath
from tpufit.store.manifest import MANIFEST_FILE, Manifest, Skipped, digest, read_sealed
from tpufit.store.shard_writing import BLOCK_BYTES, PartWriter
from tpufit.store.shards import ShardFile, file_opener
from tpufit.store.writer import (
    JOURNAL,
    PIECES,
    REPORT_FILE,
    SHARD_BYTES,
    Staging,
    as_chunk,
    manifest_of,
    staging_folders,
)

_RECEIPT_VERSION = 2
_IF_FULL = "Free some space and run the same command again. The finished shards are kept."


class PieceWriter:
    """Takes the rows of one piece."""

    def __init__(self, part: PartWriter) -> None:
        self.part = part
        self.skipped: list[Skipped] = []

    def add(self, example: Mapping[str, Any], id: str | None) -> None:
        self.add_rows(as_chunk(example), None if id is None else [id])

    def add_rows(self, chunk: Mapping[str, Any], ids: Sequence[str] | None) -> None:
        for _ in self.part.add(chunk, ids):
            pass

    def skip(self, name: str, reason: str) -> None:
        self.skipped.append(Skipped(name, reason))


class SharedFolder(NamedTuple):
    """Pieces in a hidden folder beside the dataset, which every worker has at the same path."""

    folder: Path

    def finished(self) -> int:
        return len(list(self.folder.glob("*.json")))

    def scratch(self) -> Path | None:
        if not self.folder.is_dir():
            raise TpufitError(
                "not-shared",
                f"A worker does not see {self.folder}, where the shards collect.",
                "Pack into a folder that every machine has at the same path, or to a gs:// path.",
            )
        return self.folder

    def keep(self, file: Path, split: str) -> str:
        (self.folder / split).mkdir(exist_ok=True)
        with file.open("rb+") as shard:
            os.fsync(shard.fileno())
        file.replace(self.folder / split / file.name)
        return ""

    def holds(self, shard: Manifest, split: str, mark: str) -> bool:
        path = self.folder / split / shard["file"]
        try:
            ShardFile(shard, BLOCK_BYTES, lambda: path, file_opener()).verify()
        except TpufitError:
            return False
        return True

    def read(self, name: str) -> bytes | None:
        return (self.folder / name).read_bytes() if (self.folder / name).exists() else None

    def write(self, name: str, content: bytes, scratch: Path) -> None:
        (scratch / name).write_bytes(content)
        (scratch / name).replace(self.folder / name)


class SharedBucket(NamedTuple):
    """Shards go straight to their place in `url`, where none counts until a manifest names it."""

    url: BucketPath
    receipts: BucketPath

    def finished(self) -> int:
        return len(self.receipts.objects())

    def scratch(self) -> Path | None:
        return None

    def keep(self, file: Path, split: str) -> str:
        return self._object(split, file.name).upload(file).crc32c

    def holds(self, shard: Manifest, split: str, mark: str) -> bool:
        stored = self._object(split, shard["file"]).stat()
        return stored is not None and (stored.size, stored.crc32c) == (shard["bytes"], mark)

    def read(self, name: str) -> bytes | None:
        return (self.receipts / name).read()

    def write(self, name: str, content: bytes, scratch: Path) -> None:
        (self.receipts / name).write(content)

    def _object(self, split: str, name: str) -> BucketPath:
        return self.url / Path(split, name).as_posix()


Place = SharedFolder | SharedBucket


class Piece(NamedTuple):
    place: Place
    number: int
    split: str
    ragged: bool

    def receipt(self) -> Manifest | None:
        """What was stored of this piece, if all of that is there and undamaged."""
        try:
            checksum, receipt = json.loads(self.place.read(self._name) or b"")
        except (ValueError, TypeError):
            return None
        if checksum != digest(receipt) or receipt["version"] != _RECEIPT_VERSION:
            return None
        shards = zip(receipt["shards"], receipt["marks"], strict=True)
        return receipt if all(self.place.holds(s, self.split, m) for s, m in shards) else None

    @contextlib.contextmanager
    def writing(self) -> Iterator[tuple[PieceWriter, Manifest]]:
        """Yield a writer, and the receipt, which is filled in once the block has ended well."""
        receipt: Manifest = {"version": _RECEIPT_VERSION}
        with (
            explaining_os_errors(if_full=_IF_FULL),
            tempfile.TemporaryDirectory(prefix=".tpufit-", dir=self.place.scratch()) as name,
        ):
            scratch = Path(name)
            part = PartWriter(
                self.split, scratch, self.ragged, SHARD_BYTES, self.number, digests=True
            )
            yield (writer := PieceWriter(part)), receipt
            part.end_shard()
            files = dict.fromkeys(shard["file"] for shard in part.shards)
            marks = {file: self.place.keep(scratch / file, self.split) for file in files}
            receipt |= part.snapshot() | {"skipped": writer.skipped}
            receipt["marks"] = [marks[shard["file"]] for shard in part.shards]
            self.place.write(self._name, json.dumps([digest(receipt), receipt]).encode(), scratch)

    @property
    def _name(self) -> str:
        return f"{self.number:05d}.json"


def unfinished_packs(out: Path, bucket: BucketPath | None) -> dict[str, bool]:
    """The key of each pack into `out` that was cut short, and whether it was one in pieces."""
    keys = {}
    receipts: list[Path] = []
    for folder in staging_folders(out):
        with contextlib.suppress(TpufitError):
            keys[read_sealed(folder / JOURNAL)["key"]] = False
        receipts += (folder / PIECES).glob("*/*.json")
    if bucket:
        receipts = [*map(Path, (bucket / transfers.RECEIPTS).objects())]
    return keys | {receipt.parent.name: True for receipt in receipts}


class Assembly:
    """Holds the right to write `out` while others write its pieces to `place`.

    Args:
        bucket: Where the dataset goes, if `out` is only the local folder for its small files.

    Attributes:
        receipts: Each piece with its receipt, in order, for `finish` to join.
    """

    def __init__(self, out: Path, bucket: BucketPath | None, key: str, overwrite: bool) -> None:
        self._out, self._key, self._is_finished = out, key, False
        self.receipts: Sequence[tuple[Piece, Manifest]] = ()
        self.place: Place
        with explaining_os_errors(out):
            self._staging = Staging(out, overwrite)
            pieces = self._staging.folder / PIECES
            self.place = _in_bucket(bucket, key) if bucket else SharedFolder(pieces / key)

    def __enter__(self) -> "Assembly":
        with contextlib.ExitStack() as on_failure, explaining_os_errors(self._out):
            on_failure.push(self)
            if isinstance(self.place, SharedBucket):
                transfers.mark_unfinished(self.place.url)
            else:
                self.place.folder.mkdir(parents=True, exist_ok=True)
                for other in set(self.place.folder.parent.iterdir()) - {self.place.folder}:
                    shutil.rmtree(other, ignore_errors=True)
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        has_work = isinstance(self.place, SharedFolder) and self.place.finished() > 0
        has_journal = self._staging.journal.exists()
        self._staging.close(keep=not self._is_finished and (has_work or has_journal))

    @property
    def has_journal(self) -> bool:
        """Whether one machine had begun this dataset, whose shards end elsewhere than pieces do."""
        return unfinished_packs(self._out, None).get(self._key) is False

    def finish(
        self,
        skipped: list[Skipped],
        features: FeatureSpec | None,
        classes: Sequence[str] | None,
        report: Mapping[str, Any],
    ) -> None:
        parts: dict[str, PartWriter] = {}
        with explaining_os_errors(self._out, if_full=_IF_FULL):
            for piece, receipt in self.receipts:
                if piece.split not in parts:
                    folder = self._staging.content / piece.split
                    parts[piece.split] = PartWriter(piece.split, folder, piece.ragged, SHARD_BYTES)
                parts[piece.split].adopt(receipt)
            manifest = manifest_of(self._out, parts, skipped, features, classes)
            if isinstance(self.place, SharedFolder):
                self._staging.replace_dataset(manifest, report, self.place.folder)
            else:
                for name, part in {"": manifest, **manifest["splits"]}.items():
                    (self._out / name).mkdir(exist_ok=True)
                    write_json(self._out / name / MANIFEST_FILE, part)
                write_json(self._out / REPORT_FILE, report)
                transfers.publish(self._out, self.place.url, MANIFEST_FILE)
        self._is_finished = True


def _in_bucket(url: BucketPath, key: str) -> SharedBucket:
    return SharedBucket(url, url / transfers.RECEIPTS / key)
