"""`pack`: raw data to a packed dataset."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tpufit.columns import columns_to_json
from tpufit.console import say
from tpufit.data import storing
from tpufit.data.dataset import Dataset
from tpufit.data.opening import open_source
from tpufit.data.python_data.sources import PythonSource
from tpufit.errors import TpufitError, check_choice, option, quoted
from tpufit.features.listing import KNOWN_SUFFIXES, TABLE_SUFFIXES, list_files, suffix_of
from tpufit.features.tasks import GENERATE
from tpufit.features.tfrecord.layout import DESCRIPTION_FILE
from tpufit.files import PathLike, check_path, explaining_os_errors
from tpufit.outputs import in_the_way, is_within, require_other, scratch_beside
from tpufit.packing.chats import pack_chats, preview_chats
from tpufit.packing.cluster import cluster_option, connected
from tpufit.packing.discovery import describe_left_out, plan_source
from tpufit.packing.options import RawOptions
from tpufit.packing.part_writing import Writing, write_plan
from tpufit.packing.parts import PackPlan, PackReport, say_skipped
from tpufit.packing.preview import describe_plan, preview_plan, show_example, spread
from tpufit.packing.sense import Training, check_sense
from tpufit.packing.table_columns import add_columns
from tpufit.packing.tfrecord.reading import find_tfrecords, pack_tfrecords, preview_tfrecords
from tpufit.packing.tfrecord.writing import check_output, write_tfrecords
from tpufit.storage.bucket_path import BucketPath
from tpufit.storage.transfers import local_copy, publishing, upload_folder
from tpufit.store.manifest import MANIFEST_FILE
from tpufit.store.writer import check_target, holds_dataset

_FORMATS = ("arrow", "tfrecord")


def pack(
    source: Any,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    size: str | int | Sequence[int] | None = None,
    kind: str | None = None,
    task: str | None = None,
    id_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    text_column: str | Sequence[str] | None = None,
    group: str | None = None,
    columns: str | Sequence[str] | None = None,
    categories: str | Sequence[str] | None = None,
    table: PathLike | None = None,
    store: str | None = None,
    window: str | Sequence[float] | None = None,
    channels: str | Sequence[str] | None = None,
    frames: int | None = None,
    sample_rate: int | None = None,
    seconds: float | None = None,
    tokenizer: PathLike | None = None,
    length: int | None = None,
    encoding: str | None = None,
    name_pattern: str | None = None,
    positive: str | None = None,
    masks: PathLike | None = None,
    rle_order: str | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    executor: Any = None,
) -> Dataset:
    """Decode `source` once and store it in the folder `out`. After a kill, call it again.

    Example:
        dataset = tpufit.pack("flowers", "packed", size="224x224")
        dataset = tpufit.pack("scans", "mri", labels="labels.csv", size=(64, 128, 128))
        dataset = tpufit.pack((x, y), "arrays")

    Args:
        source: A folder or file of images, volumes, videos, sound, text or TFRecords, or any data
            that `Job` takes. The other options are guessed from it, and the guesses are printed.
        labels: A table that names the files, or "folders", "names" (cat.12.jpg) or "sidecars"
            (a small file for each example). Without it, these are weighed against each other.
            "none" packs for prediction.
        size: Height and width, or depth, height and width. Without it nothing is resized.
        kind: "image", "volume", "video", "audio" or "text", for a folder that holds several kinds.
        task: "classes", "multilabel", "regression", "segmentation", or "generate" for chats,
            prompts with answers or plain text, packed into rows for the language model `tokenizer`.
        id_column, label_column, text_column: Columns by name, or by number from 1.
        group: The column whose equal values no split may part; or "folder", or "none".
        columns: Columns of numbers or categories, for the model to read beside each example.
        categories: Those of them whose numbers are codes, such as a hospital's.
        table: The table that has them, if it is neither that of the labels nor in `source`.
        store: Images as "pixels" (the default with `size`), "jpeg" or "original" (without).
        window: Volumes and deep images to uint8 between (low, high), or by "auto" or "header".
        channels: The sequences of each patient's folder to stack, or "none".
        frames: How many frames to take from each video; 16 by default.
        sample_rate: Sound is resampled to this; by default that of the files, up to 32,000 Hz.
        seconds: How much of a sound a model hears at once; by default most clips whole, up to 5.
        tokenizer: A Hugging Face model name or a local folder.
        length: Tokens for each text; by default enough for 99% of them, and at most 512.
            With "generate", the tokens in a row: by default 512, 1,024 or 2,048.
        encoding: That of tables and text files, such as "cp1251". By default it is detected.
        name_pattern: A regular expression whose first group is the label in a file's name.
        positive: The class that the table's one column of numbers gives the probability of.
        masks: A folder with a mask for each image or volume, named as it is.
        rle_order: Whether run lengths in the table count down "columns" (the default) or "rows".
        skip_bad: Leave out files that cannot be read, and list them in `Dataset.skipped`.
        overwrite: Replace the packed dataset that `out` holds.
        executor: A Dask client, its scheduler's address or any `concurrent.futures.Executor`,
            whose workers read the files and write the shards. They need `source` and `out` at
            the same paths as here, unless `out` is in a bucket.
    """
    options = RawOptions.among(locals())
    check_path("out", out)
    with explaining_os_errors():
        pack_as("arrow", source, out, options, Writing(skip_bad, overwrite, executor))
    return Dataset(out)


def pack_as(
    format: str, source: Any, out: PathLike, options: RawOptions, how: Writing
) -> dict[str, Any]:
    """Pack in either format, and describe the result."""
    check_choice(option("format"), format, _FORMATS)
    _require_apart(source, out)
    if format != "arrow":
        _refuse_cluster(how, "TFRecords are written", "Or pack first, and convert that dataset.")
    elif not _is_path(source):
        _refuse_cluster(how, "Data from Python is packed")
    elif holds_dataset(Path(source)) and BucketPath.of(out):
        _refuse_cluster(how, "A packed dataset is uploaded")
    with connected(how.executor) as executor:
        return _pack_as(format, source, out, options, how._replace(executor=executor))


def _pack_as(
    format: str, source: Any, out: PathLike, options: RawOptions, how: Writing
) -> dict[str, Any]:
    overwrite = how.overwrite
    report = PackReport()
    if format == "arrow":
        if (url := BucketPath.of(out)) and _is_path(source) and holds_dataset(Path(source)):
            options.for_kind("packed")
            dataset = Dataset(source)
            upload_folder(Path(source), url, MANIFEST_FILE, replace=overwrite)
            return _describe(dataset, report)
        with publishing(out, MANIFEST_FILE, replace=overwrite) as folder:
            check_target(folder, overwrite)
            with _naming(folder, out):
                dataset = _pack(source, folder, options, report, how._replace(bucket=url))
            return _describe(dataset, report)
    with publishing(out, DESCRIPTION_FILE, replace=overwrite) as folder:
        check_output(folder, overwrite)
        with scratch_beside(folder) as scratch:
            if _is_path(source) and holds_dataset(local := local_copy(source)):
                options.for_kind("packed")
                dataset = Dataset(local)
            else:
                with _naming(packed := Path(scratch, "packed"), out):
                    dataset = _pack(source, packed, options, report, Writing(how.skip_bad, False))
            files = write_tfrecords(dataset, folder, overwrite=overwrite)
            return _describe(dataset, report) | {"files": [file.name for file in files]}


def preview(format: str, source: PathLike, out: PathLike, options: RawOptions) -> dict[str, Any]:
    """Say what `pack_as` would do, and describe it with a few examples. Nothing is written."""
    check_choice(option("format"), format, _FORMATS)
    path, report = local_copy(source), PackReport()
    if holds_dataset(path):
        options.for_kind("packed")
        if format == "arrow" and not BucketPath.of(out):
            raise _packed_already(source)
        dataset = Dataset(path)
        sizes = {"": len(dataset)} | {name: len(split) for name, split in dataset.splits.items()}
        sample = [
            show_example(
                dataset.ids[i] if dataset.ids else None, f"row {i}", dataset[i], dataset.classes
            )
            for i in spread(len(dataset))
        ]
        return describe_plan(sizes, dataset.features, dataset.classes, sample, report)
    with _naming(path, source):
        if options.task == GENERATE:
            return preview_chats(path, _files_of(path, Path(out)), options, report)
        if _is_for_tfrecords(path, Path(out), options, report):
            return preview_tfrecords(path, report, **_tfrecord_options(options))
        return preview_plan(_plan(path, Path(out), options, report), report)


def _pack(source: Any, out: Path, options: RawOptions, report: PackReport, how: Writing) -> Dataset:
    if not _is_path(source):
        options.for_kind("Python")
        opened = open_source(source)
        if isinstance(opened, PythonSource):
            say(opened.describe(padding=False))
        dataset = storing.store(opened, out, how.overwrite)
        check_sense(Training.of_dataset(dataset), report, may_stop=False)
        for note in report.notes:
            say(note)
        return dataset
    path = local_copy(source)
    if holds_dataset(path):
        raise _packed_already(source)
    with _naming(path, source):
        return _pack_files(path, out, options, report, how)


def _pack_files(
    path: Path, out: Path, options: RawOptions, report: PackReport, how: Writing
) -> Dataset:
    shared = {"skip_bad": how.skip_bad, "overwrite": how.overwrite, "executor": how.executor}
    if options.task == GENERATE:
        return pack_chats(path, _files_of(path, out), out, options, report, **shared)
    if _is_for_tfrecords(path, out, options, report):
        chosen = _tfrecord_options(options)
        return pack_tfrecords(path, out, **chosen, **shared, report=report, bucket=how.bucket)
    plan = _plan(path, out, options, report)
    dataset = write_plan(plan, out, options.store, report, how)
    say_skipped(dataset.skipped)
    takes_any_size = plan.spec["kind"] in ("image", "audio") or "masks" in plan.spec
    if dataset.columns["x"].is_ragged and not takes_any_size:
        say(f"The examples differ in size. To train on them, pack again and pass {option('size')}.")
    return dataset


def _plan(path: Path, out: Path, options: RawOptions, report: PackReport) -> PackPlan:
    files = _files_of(path, out)
    if options.labels:
        options = dataclasses.replace(options, labels=local_copy(options.labels))
    if options.masks:
        options = dataclasses.replace(options, masks=local_copy(options.masks))
    if options.table:
        options = dataclasses.replace(options, table=local_copy(options.table))
    plan = plan_source(path, files, options, report)
    if options.columns:
        add_columns(plan, path, files, options, report)
    plan.encoding = options.encoding
    y = plan.parts[0].columns.get("y")
    is_single = y is not None and y.ndim > 1 and len(plan.spec["targets"]) == 1
    if options.positive and not is_single:
        raise TpufitError(
            "bad-argument",
            f"{option('positive')} needs a table with one column of probabilities, and the labels "
            f"are from {report.origin or 'nowhere'}.",
            "Leave it out.",
        )
    check_sense(Training.of(plan), report, may_stop=options.task is None)
    report.say_findings()
    return plan


def _tfrecord_options(options: RawOptions) -> dict[str, Any]:
    options = options.for_kind("TFRecord")
    return {"size": options.size, "label": ",".join(options.label_column or ()) or None}


def _refuse_cluster(how: Writing, work: str, other_way: str = "") -> None:
    if how.executor is not None:
        fix = f"Leave out {cluster_option()}. {other_way}".strip()
        raise TpufitError("bad-argument", f"{work} on this machine only.", fix)


def _packed_already(source: PathLike) -> TpufitError:
    command = f"tpufit train {quoted(source)} --out run"
    return TpufitError("bad-argument", f"{source} is packed already.", f"Use it: {command}")


@contextlib.contextmanager
def _naming(local: Path, given: PathLike) -> Iterator[None]:
    """Let errors speak of the place that the user named, and not of its local stand-in."""
    try:
        yield
    except TpufitError as error:
        # A full disk is the local one.
        if local != Path(given) and error.code != "disk-full":
            name = os.fspath(given).rstrip("/")
            error.message = error.message.replace(str(local), name)
            error.fix = error.fix.replace(str(local), name)
        raise


def _is_for_tfrecords(path: Path, out: Path, options: RawOptions, report: PackReport) -> bool:
    """Competitions ship their data in both forms. A table of labels can only mean the files."""
    if options.kind or options.masks or not find_tfrecords(path):
        return False
    files = _files_of(path, out) if path.is_dir() else []
    others = [file for file in files if suffix_of(file.name) in KNOWN_SUFFIXES - TABLE_SUFFIXES]
    if others and not (options.labels or options.columns):
        instead = f"With {option('kind')}, they are packed and the TFRecords are not."
        say(f"{describe_left_out(others)} {instead}")
    if others and (options.labels or options.columns):
        return False
    tables = [file for file in files if suffix_of(file.name) in TABLE_SUFFIXES]
    report.offer(path, [file for file in tables if file.name != DESCRIPTION_FILE])
    return True


def _require_apart(source: Any, out: PathLike) -> None:
    """Overwriting must not take the source with it, nor packing read an earlier output."""
    if isinstance(source, Dataset) and is_within(source.path, out) and holds_dataset(Path(out)):
        raise in_the_way(f"{source.path} is an input, and lies in {out}.")
    if _is_path(source):
        require_other(out, [source], "Choose another folder.")
    if _is_path(source) and Path(out, DESCRIPTION_FILE).exists():
        for file in find_tfrecords(Path(source)):
            if is_within(file, out):
                raise in_the_way(f"{file} is an input, and lies in {out}.")


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _files_of(source: Path, out: Path) -> list[Path]:
    """The source's files, less those of an earlier pack into a folder inside it."""
    if not source.exists():
        raise TpufitError("no-examples", f"{source} does not exist.", "Check the path.")
    with explaining_os_errors(fix="Check the folder's permissions."):
        files = list_files(source)
    if out.resolve().is_relative_to(source.resolve()):
        inside = source / out.resolve().relative_to(source.resolve())
        return [file for file in files if not file.is_relative_to(inside)]
    return files


def _describe(dataset: Dataset, report: PackReport) -> dict[str, Any]:
    features = dataset.features or {}
    return {
        "examples": len(dataset),
        "splits": {name: len(split) for name, split in dataset.splits.items()},
        "kind": features.get("kind"),
        "task": features.get("task"),
        "classes": dataset.classes,
        "columns": columns_to_json(dataset.columns),
        "bytes": sum(part.stored_bytes for part in (dataset, *dataset.splits.values())),
        **report.remarks(),
        "skipped": [entry._asdict() for entry in dataset.skipped],
    }
