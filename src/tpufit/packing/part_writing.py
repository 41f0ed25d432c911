"""Carry out a plan: cut its examples into tasks, for this machine's cores or for a cluster."""

import contextlib
import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tpufit.console import Progress, say
from tpufit.data.dataset import Dataset
from tpufit.errors import TpufitError, option
from tpufit.features.array_files import ArrayRow, close_stacks
from tpufit.features.bad_files import BAD_FILE
from tpufit.features.spec import holds_the_gil, with_encoding
from tpufit.features.volumes.preparation import DtypeTooNarrow
from tpufit.packing.cluster import Workers
from tpufit.packing.parts import PackPlan, PackReport
from tpufit.packing.piece_writing import Share, group_stretches, say_if_changed, write_pieces
from tpufit.packing.sample_check import warn_of_lost_signal
from tpufit.packing.stretches import Packer, are_table_texts, cut
from tpufit.packing.word_cache import forget_words
from tpufit.packing.workers import map_in_order, workers_for
from tpufit.storage.bucket_path import BucketPath
from tpufit.store.pieces import Assembly, unfinished_packs
from tpufit.store.writer import SHARD_BYTES, DatasetWriter

_TASK_BYTES = 2 << 20
_MOST_FILES_A_TASK = 16
_ROWS_A_TASK = 2048
# Starting processes takes about as long as reading this many DICOM files.
_LEAST_FILES_FOR_PROCESSES = 500
# Past this, threads wait for the interpreter more than they decode.
_MOST_USEFUL_THREADS = 8


class Writing(NamedTuple):
    """How a dataset is written. With a `bucket`, the folder that is named is only its outbox."""

    skip_bad: bool
    overwrite: bool
    executor: Any = None
    bucket: BucketPath | None = None


class _Begun(NamedTuple):
    key: str
    source_bytes: int
    has_pieces: bool


def write_plan(
    plan: PackPlan, out: Path, store: str | None, report: PackReport, how: Writing
) -> Dataset:
    store = _choose_store(plan, store)
    key, source_bytes = _identify(plan, store)
    unfinished = unfinished_packs(out, how.bucket)
    # A pack that had to widen its dtype says so in its key, or each retry would undo its work.
    own = max((each for each in unfinished if each.startswith(key)), default=key)
    say_if_changed(unfinished, own)
    if own != key:
        plan.spec["dtype"] = own.removeprefix(f"{key}-")
    try:
        while True:
            try:
                begun = _Begun(own, source_bytes, unfinished.get(own, False))
                dataset = _write(plan, out, store, report, how, begun)
                break
            except DtypeTooNarrow as error:
                say(f"{error.message} Starting again with {error.needed}.")
                plan.spec["dtype"], own = error.needed, f"{key}-{error.needed}"
        sources = {part.name: part.examples for part in plan.parts}
        report.notes += warn_of_lost_signal(dataset, sources, plan.encoding, out)
        return dataset
    finally:
        close_stacks()
        forget_words()


def _choose_store(plan: PackPlan, store: str | None) -> str:
    has_files = isinstance(plan.parts[0].examples[0].raw, Path)
    can_keep = plan.spec["kind"] == "image" and has_files and not plan.spec["size"]
    if store == "original" and not can_keep:
        raise TpufitError(
            "bad-argument",
            f"{option('store', 'original')} keeps image files as they are, "
            f"so it takes no {option('size')} and neither arrays nor DICOM.",
            f"Leave one of them out, or pass {option('store', 'jpeg')}.",
        )
    return store or ("original" if can_keep else "pixels")


def _write(
    plan: PackPlan, out: Path, store: str, report: PackReport, how: Writing, begun: _Begun
) -> Dataset:
    total = sum(len(part.examples) for part in plan.parts)
    key, source_bytes, has_pieces = begun
    tasks = cut(plan, _examples_a_task(plan, source_bytes // total))
    packer = Packer(with_encoding(plan.spec, plan.encoding), store, how.skip_bad, str(out), total)
    first = plan.parts[0].examples[0].raw
    workers = workers_for(max(source_bytes // total, _example_bytes(plan)))
    is_files = isinstance(first, Path) and plan.spec["kind"] != "text"
    processes = len(plan.files) >= _LEAST_FILES_FOR_PROCESSES and (
        holds_the_gil(first) or (is_files and workers > _MOST_USEFUL_THREADS)
    )
    ragged = plan.spec.get("size", ()) is None and not isinstance(first, ArrayRow)
    if how.executor is not None or has_pieces:
        # Each worker also holds a shard.
        crew = Workers(how.executor, min(workers, workers_for(SHARD_BYTES)), processes)
        read_bytes = source_bytes // total
        shares = [
            Share(g[0].split, functools.partial(packer.fill, g), sum(len(s.examples) for s in g))
            for g in group_stretches(tasks, read_bytes, _stored_bytes(plan) or read_bytes)
        ]
        with Assembly(out, how.bucket, key, how.overwrite) as assembly:
            with Progress("Packing", total, "examples") as progress:
                skipped = write_pieces(
                    shares,
                    assembly,
                    crew,
                    progress,
                    ragged=ragged,
                    skip_bad=how.skip_bad,
                    refusal=packer.refusal,
                )
            assembly.finish(skipped, plan.spec, plan.classes, report.to_json(skipped))
        return Dataset(str(how.bucket or out))
    with DatasetWriter(
        out, key=key, expected=total, overwrite=how.overwrite, ragged=ragged, digests=True
    ) as writer:
        if writer.skipped and not how.skip_bad:
            raise packer.refusal(TpufitError(BAD_FILE, writer.skipped[0].reason))
        done = writer.cursor or 0
        raws = (task.raws for task in tasks[done:])
        earlier = sum(len(task.examples) for task in tasks[:done])
        with (
            Progress("Packing", total, "examples", done=earlier) as progress,
            contextlib.closing(map_in_order(packer.extract, raws, workers, processes)) as results,
        ):
            for task, rows in zip(tasks[done:], results, strict=True):
                writer.begin_split(task.split)
                packer.write(task, rows, writer)
                done += 1
                writer.checkpoint(done)
                progress.advance(len(task.examples))
        writer.finish(
            features=plan.spec, classes=plan.classes, report=report.to_json(writer.skipped)
        )
        return Dataset(out)


def _identify(plan: PackPlan, store: str) -> tuple[str, int]:
    """A digest of all that decides the dataset's content, and the size of the source."""
    spec = with_encoding(plan.spec, plan.encoding)
    digest = xxhash.xxh3_128(json.dumps([spec, plan.classes, store]).encode())
    for part in plan.parts:
        digest.update(json.dumps([part.name, [example.id for example in part.examples]]).encode())
        for column in part.columns.values():
            digest.update(column.tobytes())
    size = 0
    for file in plan.files:
        with contextlib.suppress(OSError):  # A broken link is reported when it is read.
            status = file.stat()
            digest.update(ascii((file.absolute(), status.st_size, status.st_mtime_ns)).encode())
            size += status.st_size
    return digest.hexdigest(), size


def _example_bytes(plan: PackPlan) -> int:
    size = plan.spec.get("size")
    return 3 * math.prod(size) * plan.spec.get("frames", 1) if size else 0


def _stored_bytes(plan: PackPlan) -> int:
    """About what an example takes in a shard, or 0 if only its file can tell."""
    if plan.spec["kind"] == "text":
        return 2 * plan.spec["length"]
    first = plan.parts[0].examples[0].raw
    return _example_bytes(plan) or (first.read().nbytes if isinstance(first, ArrayRow) else 0)


def _examples_a_task(plan: PackPlan, file_bytes: int) -> int:
    """From the data alone, so that the dataset's bytes do not depend on the machine."""
    first = plan.parts[0].examples[0].raw
    if isinstance(first, ArrayRow):
        size = max(first.read().nbytes, _example_bytes(plan), 1)
        return max(1, min(_TASK_BYTES // size, _ROWS_A_TASK))
    if are_table_texts(plan):
        return max(1, min(_ROWS_A_TASK, _TASK_BYTES // plan.spec["length"]))
    if plan.spec["kind"] in ("video", "volume"):
        return 1
    size = max(file_bytes, _example_bytes(plan), 1)
    return max(1, min(_TASK_BYTES // size, _MOST_FILES_A_TASK))
