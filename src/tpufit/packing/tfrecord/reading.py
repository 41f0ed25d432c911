"""Pack TFRecord files: find them, survey every record, then decode them into a dataset."""

import dataclasses
import functools
import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tpufit.console import Progress
from tpufit.data.dataset import Dataset
from tpufit.errors import TpufitError, option
from tpufit.features.bad_files import BAD_FILE, unless_bad
from tpufit.features.listing import KNOWN_SUFFIXES, NAMED_AS_SHARD, NAMED_AS_TFRECORD, list_files
from tpufit.features.tfrecord.layout import (
    DESCRIPTION_FILE,
    Field,
    Layout,
    infer_layout,
)
from tpufit.features.tfrecord.wire_format import (
    parse_example,
    starts_with_a_record,
)
from tpufit.files import PathLike
from tpufit.hardware.detection import usable_cores
from tpufit.outputs import is_manifest
from tpufit.packing.cluster import Workers
from tpufit.packing.copies import one_copy
from tpufit.packing.image_survey import with_shared_window
from tpufit.packing.parts import PackReport, say_skipped
from tpufit.packing.piece_writing import Share, say_if_changed, write_pieces
from tpufit.packing.preview import describe_plan, show_example, spread
from tpufit.packing.sample_check import warn_of_lost_signal
from tpufit.packing.sense import check_sense
from tpufit.packing.tfrecord.description import Shard, read_description
from tpufit.packing.tfrecord.spans import Decoder, Raw, Span, group_records
from tpufit.packing.tfrecord.surveying import survey_records
from tpufit.packing.workers import workers_for
from tpufit.storage.bucket_path import BucketPath
from tpufit.store.manifest import Skipped, digest
from tpufit.store.pieces import Assembly, unfinished_packs
from tpufit.store.writer import SHARD_BYTES, DatasetWriter

_SPLIT_WORDS = {
    "": ("train", "training"),
    "validation": ("val", "valid", "validation", "eval", "dev"),
    "test": ("test", "testing"),
}
_FOLDERS_DEEP = 3
_RECORDS_AT_ONCE = 256
_BYTES_AT_ONCE = 32 << 20


class _Plan(NamedTuple):
    """`sizes` counts the records of each split, and `groups` has the spans of each piece."""

    layout: Layout
    shards: list[Shard]
    sizes: Counter[str]
    groups: list[list[Span]]


def pack_tfrecords(
    path: PathLike,
    out: PathLike,
    *,
    size: Sequence[int] | None = None,
    label: str | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    report: PackReport | None = None,
    executor: Any = None,
    bucket: BucketPath | None = None,
) -> Dataset:
    """Pack the files that `path` names. `label` is the name of the feature to predict."""
    report, path, out = report or PackReport(), Path(path), Path(out)
    try:
        files = one_copy(path, find_tfrecords(path), size, report.notes)
        layout, shards = _find(path, files, label)
        key = digest([[_stamp(shard) for shard in shards], size, label, repr(layout)])
        say_if_changed(unfinished := unfinished_packs(out, bucket), key)
        workers = None
        if executor is not None or unfinished.get(key):
            workers = Workers(executor, workers_for(SHARD_BYTES))
        plan = _plan(layout, shards, size, label, skip_bad, report, workers)
        layout, total = plan.layout, plan.sizes.total()
        decoder = Decoder(layout, size, skip_bad)
        fields = [field for split in layout.splits.values() for field in split.values()]
        ragged = any(-1 in field.shape and field.encoding != "image" for field in fields)
        if workers:
            with Assembly(out, bucket, key, overwrite) as assembly:
                skipped = _copy_pieces(decoder, plan, assembly, workers, ragged)
                assembly.finish(skipped, layout.spec, layout.classes, report.to_json(skipped))
        else:
            with DatasetWriter(
                out, key=key, expected=total, overwrite=overwrite, ragged=ragged, digests=True
            ) as writer:
                _copy(decoder, shards, writer, total)
                summary = report.to_json(writer.skipped)
                writer.finish(features=layout.spec, classes=layout.classes, report=summary)
        dataset = Dataset(str(bucket) if workers and bucket else out)
        say_skipped(dataset.skipped)
        report.notes += warn_of_lost_signal(dataset, folder=out)
        return dataset
    except TpufitError as error:
        if error.code != BAD_FILE:
            raise
        fix = f"Nothing was written to {out}. {error.fix} "
        fix += f"Or pass {option('skip_bad', True)} to pack the rest."
        raise TpufitError(error.code, error.message, fix) from error


def preview_tfrecords(
    path: Path, report: PackReport, *, size: Sequence[int] | None, label: str | None
) -> dict[str, Any]:
    """The plan for the files that `path` names, with the first training records."""
    found = _find(path, one_copy(path, find_tfrecords(path), size, report.notes), label)
    layout, shards, sizes, _ = _plan(*found, size, label, True, report, None)
    records = (raw for shard in shards if not shard.split for raw in Span(shard).read())
    sample = []
    for raw in itertools.islice(records, len(spread(sizes[""]))):
        decoded = Decoder(layout, size).decode("", raw)
        if isinstance(raw, Raw) and not isinstance(decoded, TpufitError):
            sample.append(show_example(decoded[1], raw.where, decoded[0], layout.classes))
        else:
            sample.append(show_example(None, str(path), {}, None) | {"problem": decoded.message})
    return describe_plan(sizes, layout.spec, layout.classes, sample, report)


def find_tfrecords(path: Path) -> list[Path]:
    """The TFRecord files that `path` names: one file, a pattern with `*`, or a folder."""
    if path.is_file():
        return [path] if NAMED_AS_TFRECORD.search(path.name) or starts_with_a_record(path) else []
    if not path.exists():
        matches = sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207 - may be absolute
        return [file for match in matches if match.exists() for file in find_tfrecords(match)]
    levels = (path.glob("/".join("*" * depth)) for depth in range(1, _FOLDERS_DEEP + 1))
    files = sorted(
        file
        for file in itertools.chain.from_iterable(levels)
        if _is_among_others(file)
        and not any(p.startswith(".") for p in file.relative_to(path).parts)
    )
    # What tpufit wrote into a folder below is a copy of what lies around it.
    copies = {
        f for f in {file.parent for file in files} - {path} if is_manifest(f / DESCRIPTION_FILE)
    }
    if copies and any(f.parent not in copies for f in (*files, *list_files(path, KNOWN_SUFFIXES))):
        return [file for file in files if file.parent not in copies]
    return files


def _is_among_others(file: Path) -> bool:
    if NAMED_AS_TFRECORD.search(file.name):
        return file.is_file()
    return bool(NAMED_AS_SHARD.search(file.name)) and starts_with_a_record(file)


def _assign_splits(path: Path, files: list[Path]) -> list[Shard]:
    """The training files first. Without any, all the files are one dataset."""
    names = [str(file.relative_to(path)) if path.is_dir() else file.name for file in files]
    shards = [Shard(file, _split_of(name)) for file, name in zip(files, names, strict=True)]
    if all(shard.split for shard in shards):
        return [Shard(file, "") for file in files]
    return sorted(shards, key=lambda shard: list(_SPLIT_WORDS).index(shard.split))


def _split_of(name: str) -> str:
    """The word nearest the end decides, as in `train_data/val00.tfrec`."""
    for word in reversed(re.findall(r"[a-z]+", name.lower())):
        for split, words in _SPLIT_WORDS.items():
            if word in words:
                return split
    return ""


def _stamp(shard: Shard) -> tuple[object, ...]:
    status = shard.path.stat()
    return str(shard.path.absolute()), shard.split, status.st_size, status.st_mtime_ns


def _plan(
    layout: Layout | None,
    shards: list[Shard],
    size: Sequence[int] | None,
    label: str | None,
    skip_bad: bool,
    report: PackReport,
    workers: Workers | None,
) -> _Plan:
    """What the files hold, said and tested for sense."""
    groups = [[Span(shard)] for shard in shards]
    if workers:
        groups = group_records(shards, 3 * math.prod(size) if size else 0, workers)
    survey, sizes = None, Counter[str]()
    if layout is None:
        survey = survey_records(groups, label, skip_bad, report, workers)
        layout, sizes = infer_layout(survey, label, size), survey.records
    else:
        for shard in shards:
            sizes[shard.split] += shard.records or 0
    layout = _scaled(_sized(layout, size), shards, report)
    _describe(layout, shards, sizes.total(), report)
    if survey:
        # Whoever wrote the records chose their label, so a doubt does not stop the pack.
        check_sense(survey.training(layout), report, may_stop=False)
    report.say_findings()
    return _Plan(layout, shards, sizes, groups)


def _find(path: Path, files: list[Path], label: str | None) -> tuple[Layout | None, list[Shard]]:
    """The files, and their layout if tpufit wrote them and the user asks for no other label."""
    if not files:
        raise TpufitError("no-examples", f"{path} has no TFRecord files.", "Check the path.")
    folder = files[0].parent
    if label is not None or not (folder / DESCRIPTION_FILE).exists():
        return None, _assign_splits(path, files)
    layout, written = read_description(folder)
    by_path = {shard.path: shard for shard in written}
    if not all(file in by_path for file in files):
        return None, _assign_splits(path, files)
    if path.is_dir():
        if missing := [str(shard.path) for shard in written if shard.path not in files]:
            raise TpufitError(
                "damaged-tfrecord",
                f"{folder / DESCRIPTION_FILE} lists files that are missing: {missing[:5]}.",
                f'Copy them again, or pack the others as "{folder}/*.tfrecord".',
            )
        return layout, written
    shards = [shard for shard in written if shard.path in files]
    if shards[0].split:
        main = shards[0].split
        layout = dataclasses.replace(layout, splits=layout.splits | {"": layout.splits[main]})
        shards = [shard._replace(split="") if shard.split == main else shard for shard in shards]
    return layout, shards


def _sized(layout: Layout, size: Sequence[int] | None) -> Layout:
    if size is None:
        return layout
    if len(size) != 2 or all(field.encoding != "image" for field in layout.splits[""].values()):
        raise TpufitError(
            "bad-argument",
            f"The size is {list(size)}, but in TFRecord files only image files can be resized.",
            "Pass HEIGHTxWIDTH for records of JPEG or PNG images, and no size for others.",
        )
    return dataclasses.replace(layout, spec=layout.spec and layout.spec | {"size": list(size)})


def _scaled(layout: Layout, shards: Sequence[Shard], report: PackReport) -> Layout:
    def images() -> Iterator[bytes]:
        for shard in shards:
            for raw in Span(shard).read():
                with unless_bad():
                    if isinstance(raw, Raw):
                        record = parse_example(raw.content, raw.where)
                        yield layout.example(shard.split, record, lambda x, _: x, raw.where)["x"]

    if (
        not layout.spec
        or "x" not in layout.splits[""]
        or layout.splits[""]["x"].encoding != "image"
    ):
        return layout
    return dataclasses.replace(layout, spec=with_shared_window(layout.spec, images(), report))


def _describe(layout: Layout, shards: Sequence[Shard], total: int, report: PackReport) -> None:
    def content(field: Field) -> str:
        return "images" if field.encoding == "image" else f"{field.dtype}{list(field.shape)}"

    splits = ", ".join(dict.fromkeys(shard.split or "train" for shard in shards))
    files = "1 TFRecord file" if len(shards) == 1 else f"{len(shards):,} TFRecord files ({splits})"
    lines = [
        f"{column}: {content(field)} from {', '.join(field.features)}"
        for column, field in layout.splits[""].items()
    ]
    if layout.id_feature is not None:
        lines.append(f"ids from {layout.id_feature}")
    report.found = f"{total:,} records in {files}"
    report.notes += [*lines, *layout.remarks]
    if layout.unused:
        report.unused_columns["the records"] = list(layout.unused)


def _copy_pieces(
    decoder: Decoder, plan: _Plan, assembly: Assembly, workers: Workers, ragged: bool
) -> list[Skipped]:
    shares = [Share(g[0].shard.split, functools.partial(decoder.fill, g)) for g in plan.groups]
    with Progress("Packing", plan.sizes.total(), "records") as progress:
        return write_pieces(
            shares, assembly, workers, progress, ragged=ragged, skip_bad=decoder.skip_bad
        )


def _copy(decoder: Decoder, shards: Sequence[Shard], writer: DatasetWriter, total: int) -> None:
    if writer.skipped and not decoder.skip_bad:
        raise TpufitError(BAD_FILE, writer.skipped[0].reason)
    first_shard, done = writer.cursor or (0, 0)
    has_images = any(field.encoding == "image" for field in decoder.layout.splits[""].values())
    with (
        ThreadPoolExecutor(usable_cores(), thread_name_prefix="tpufit-pack") as pool,
        Progress("Packing", total, "records", len(writer)) as progress,
    ):
        for index, shard in itertools.islice(enumerate(shards), first_shard, None):
            decode = functools.partial(decoder.decode, shard.split)
            writer.begin_split(shard.split)
            for group in _in_groups(itertools.islice(Span(shard).read(), done, None)):
                # Only image decoders release the GIL.
                for decoded in (pool.map if has_images else map)(decode, group):
                    decoder.write(decoded, writer)
                done += len(group)
                writer.checkpoint((index, done))
                progress.advance(len(group))
            done = 0


def _in_groups(records: Iterator[Raw | TpufitError]) -> Iterator[list[Raw | TpufitError]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        size += len(record.content) if isinstance(record, Raw) else 0
        if len(group) == _RECORDS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group
