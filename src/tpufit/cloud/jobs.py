"""A job for the cloud, and the file that lists several."""

import codecs
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tpufit.console import say
from tpufit.errors import TpufitError, quoted
from tpufit.storage.bucket_path import BucketPath

# Splits the words of a `tpufit train` command into its targets and {"--flag": value or None}.
TrainParser = Callable[[Sequence[str]], tuple[list[str], dict[str, str | None]]]

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
_MODEL_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SET_BY_THE_FLEET = (
    *("--require", "--simulate", "--coordinator", "--hosts", "--host-index"),
    *("--time-limit", "--json"),
)
# These may change from one start of a run to the next, so they are no part of its name.
_NOT_IN_NAMES = ("--epochs", "--checkpoint-every", "--resume-from")
# A dataset's tokenizer names a backbone, and sounds and videos may be stored encoded.
_SIGNS_IN_MANIFESTS = {"transformers": rb'"tokenizer_json"', "av": rb'"kind": *"(audio|video)"'}


@dataclass(frozen=True, kw_only=True)
class CloudJob:
    """One `tpufit train` command.

    Attributes:
        script: The local file that defines the job; None if `target` is a dataset in a bucket.
        target: The job's name in `script`, or the dataset.
        extra_datasets: Those that it trains on as well.
    """

    name: str
    run: BucketPath
    script: Path | None
    target: str
    options: Mapping[str, str | None]
    environment: Mapping[str, str]
    extra_datasets: Sequence[str] = ()

    @property
    def id(self) -> str:
        return short_id(self.run)

    def needed_modules(self, *, asks_bucket: bool) -> set[str]:
        """What tpufit itself will import for this job, beyond what it always needs."""
        for_options = {"peft"} if "--lora" in self.options else set()
        return for_options | (self._modules_for_dataset() if asks_bucket else set())

    def _modules_for_dataset(self) -> set[str]:
        dataset = None if self.script else BucketPath.of(self.target)
        manifest = (dataset and (dataset / "dataset.json").read()) or b""
        return {module for module, sign in _SIGNS_IN_MANIFESTS.items() if re.search(sign, manifest)}

    def fingerprint(self) -> str:
        """Changes when the user asks for something else."""
        asked = [self.target, self.options, self.environment, *self.extra_datasets]
        command = json.dumps(asked, sort_keys=True)
        return xxhash.xxh3_64_hexdigest(
            command.encode() + (self.script.read_bytes() if self.script else b"")
        )

    def arguments(self, code_root: Path | None, flags: Sequence[str] | None = None) -> list[str]:
        """The target as seen from the shipped folder, and those options that are in `flags`."""
        target = self.target
        if self.script and code_root:
            target = f"./{self.script.relative_to(code_root).as_posix()}:{target}"
        chosen = {f: value for f, value in self.options.items() if flags is None or f in flags}
        targets = [target, *(self.extra_datasets if flags is None else ())]
        return [*targets, *(f if value is None else f"{f}={value}" for f, value in chosen.items())]


def short_id(url: BucketPath) -> str:
    return xxhash.xxh3_64_hexdigest(str(url).encode())[:10]


def single_job(words: Sequence[str], out: BucketPath, parse: TrainParser) -> CloudJob:
    return _job(words, parse, lambda name, given: out)


def read_jobs(
    file: Path, shared: Sequence[str], out: BucketPath, parse: TrainParser
) -> list[CloudJob]:
    """One job a line. `shared` options go to every job that does not set them itself."""

    def place(name: str, given: str | None) -> BucketPath:
        run = BucketPath.of(given) or BucketPath.of(f"{out}/{given or name}")
        if run is None or run == out or not run.key:
            raise TpufitError("bad-argument", f"--out is {given!r}.", "Name a folder for the run.")
        return run

    jobs: dict[BucketPath, tuple[int, CloudJob]] = {}
    for number, line in enumerate(_lines(file), 1):
        try:
            if words := _words(line):
                job = _job(words, parse, place, shared)
                if jobs.setdefault(job.run, (number, job))[0] != number:
                    raise TpufitError(
                        "bad-argument",
                        f"line {jobs[job.run][0]} trains into {job.run} too.",
                        "Give one of them a run of its own with --out NAME.",
                    )
        except TpufitError as error:
            message = f"{file}, line {number}: {error.message}"
            raise TpufitError(error.code, message, error.fix) from error
    if not jobs:
        raise TpufitError("bad-argument", f"{file} lists no jobs.", "Write one on each line.")
    return [job for _, job in jobs.values()]


def _lines(file: Path) -> list[str]:
    content = file.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.split(r"\r\n?|\n", content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeError as error:
        raise TpufitError("bad-argument", f"{file}: {error}.", "Save it as UTF-8.") from error


def _words(line: str) -> list[str]:
    """Split as a shell would, with nothing expanded. A comment starts only where a word could."""
    if re.search(r"[\x00-\x08\x0e-\x1f]", line):
        raise TpufitError("bad-argument", "it holds control characters.", "Save it as UTF-8 text.")
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\f\v\N{NO-BREAK SPACE}"
    words = []
    try:
        while line[lexer.instream.tell() :].strip()[:1] not in ("", "#"):  # type: ignore[attr-defined]
            words.append(str(lexer.get_token()))
    except ValueError as error:
        fix = "Close the quote, and keep each job on one line."
        raise TpufitError("bad-argument", f"{str(error).lower()}.", fix) from error
    return words


def _job(
    words: Sequence[str],
    parse: TrainParser,
    place: Callable[[str, str | None], BucketPath],
    shared: Sequence[str] = (),
) -> CloudJob:
    words, environment = list(words), {}
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        environment[assignment[1]] = assignment[2]
        del words[0]
    if words[:2] == ["tpufit", "train"]:
        del words[:2]
    (target, *extra), own = parse(words)
    targets, options = parse([*shared, *words])
    if targets != [target, *extra]:
        message = f"{targets[0]} is on the command line too."
        raise TpufitError(
            "bad-argument", message, "With --jobs, only the file names what to train."
        )
    for path in extra:
        if BucketPath.of(path) is None:
            fix = "After the target, pass only packed datasets in a bucket."
            raise TpufitError("bad-target", f"A TPU cannot read {path}.", fix)
    extra = [str(BucketPath.of(path)) for path in extra]
    for flag in options.keys() & _SET_BY_THE_FLEET:
        raise TpufitError("bad-argument", f"{flag} is not for jobs in the cloud.", "Leave it out.")
    for flag in options.keys() & {"--backbone", "--weights", "--resume-from", "--init-from"}:
        if not os.path.lexists(value := str(options[flag])):
            continue
        message = f"{flag} is {value}, on this machine, where a TPU cannot read it."
        # A clone of a model, or a run of it, often has its name.
        if flag != "--backbone" or not _MODEL_NAME.fullmatch(value):
            fix = "A run must be in a bucket. Pretrained weights are downloaded by the TPU itself."
            raise TpufitError("bad-argument", message, fix)
        say(f"Warning: {message} The TPU will look for a published model of that name.")
    script, target = _locate(target)
    if script is None and ".py:" in (metric := options.get("--metric") or ""):
        raise TpufitError(
            "bad-argument",
            f"--metric is {metric}, but a job on a dataset takes none of your files to the TPU.",
            f"Write job = tpufit.recipes.recipe_for({target!r}, metric=...) in a script beside "
            "that file, and pass the script as the target.",
        )
    parts = [script.stem, "" if target == "job" else target] if script else [target.split("/")[-1]]
    parts += [path.rpartition("/")[2] for path in extra]
    parts += [f"{key}-{value}" for key, value in environment.items()]
    parts += [f"{flag}-{value or ''}" for flag, value in own.items() if flag not in _NOT_IN_NAMES]
    name = re.sub(r"[^\w.]+|\.\.+", "-", "-".join(parts).lower()).strip("-.")[:150] or "job"
    run = place(name, options.pop("--out", None))
    return CloudJob(
        name=run.name,
        run=run,
        script=script,
        target=target,
        options=options,
        environment=environment,
        extra_datasets=extra,
    )


def _locate(target: str) -> tuple[Path | None, str]:
    if dataset := BucketPath.of(target):
        return None, str(dataset)
    file, _, name = (f"{target}:job" if target.endswith(".py") else target).rpartition(":")
    if file.endswith(".py") and Path(file).is_file():
        return Path(file).resolve(), name
    if Path(target).is_dir():
        raise TpufitError(
            "bad-target",
            f"{target} is on this machine, where a TPU cannot read it.",
            f"Put it in your bucket, and pass that path: tpufit pack {quoted(target)} gs://BUCKET/packed",
        )
    raise TpufitError(
        "bad-target",
        f"{file if file.endswith('.py') else target} does not exist.",
        "Pass file.py:job, or a packed dataset in a bucket.",
    )
