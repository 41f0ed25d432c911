"""`pack --task generate`: files of chats to full rows of tokens, and what was cut on the way."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tpufit.console import Progress
from tpufit.data.dataset import Dataset
from tpufit.errors import TpufitError, option
from tpufit.features.bad_files import BAD_FILE
from tpufit.features.chat_records import (
    ALPACA,
    TEXT,
    Chat,
    is_counted,
    read_records,
    reasoning_in,
    to_chat,
)
from tpufit.features.chats import IGNORED, Tokens, chat_files, encoder_of
from tpufit.features.listing import TABLE_SUFFIXES, suffix_of
from tpufit.features.spec import FeatureSpec, new_spec
from tpufit.features.tables import SPLIT_NAMES, plain_name
from tpufit.features.tasks import GENERATE
from tpufit.features.text_examples import id_column, row_ids
from tpufit.findings import counted
from tpufit.packing.chat_models import EXAMPLE_MODEL, LanguageModel, read_language_model
from tpufit.packing.cluster import Workers
from tpufit.packing.options import RawOptions
from tpufit.packing.parts import SPLITS, TRAIN, PackReport, say_skipped, some_of, split_named
from tpufit.packing.preview import describe_plan, spread
from tpufit.packing.row_filling import fill_rows
from tpufit.packing.texts import files_by_split
from tpufit.store.manifest import Skipped
from tpufit.store.writer import REPORT_FILE, DatasetWriter

_DEFAULT_LENGTHS = (512, 1024, 2048)
_COVERED_PERCENT = 99
_FULL_ENOUGH = 0.95
_CHATS_AT_ONCE = 512
# For a cluster, where each task carries the tokenizer.
_CHATS_A_TASK = 8192
_TOKENS_AT_ONCE = 1 << 20
_SHOWN_CHARACTERS = 400
_MARKS = ("\u27e6", "\u27e7")


class _Source(NamedTuple):
    id: str
    chat: Chat


@dataclasses.dataclass
class _Split:
    sources: list[_Source] = dataclasses.field(default_factory=list)
    tokens: list[Tokens] = dataclasses.field(default_factory=list)
    rows: list[np.ndarray] = dataclasses.field(default_factory=list)


class _Plan:
    """All of the work but the writing, so that a dry run has the true figures."""

    def __init__(
        self, source: Path, files: Sequence[Path], options: RawOptions, report: PackReport
    ) -> None:
        self._source, self._files, self._report = source, files, report
        self._options = options.for_kind("chat")
        self._columns = _named_columns(options)
        self.splits = {name: _Split() for name in SPLITS}
        self.bad: list[tuple[str, TpufitError]] = []
        self.spec: FeatureSpec = {}
        self._id_title: str | None = None

    def make(self, *, skip_bad: bool, executor: Any = None) -> None:
        if not self._options.tokenizer:
            raise TpufitError(
                "bad-argument",
                f"{option('task', GENERATE)} needs the model whose tokens and template to use.",
                f"Pass its name or folder, as in {option('tokenizer', EXAMPLE_MODEL)}.",
            )
        used = self._read()
        self._check(skip_bad)
        model = read_language_model(self._options.tokenizer)
        self.spec = self._make_spec(model, used)
        self._tokenise(executor)
        self._check(skip_bad)
        self.spec["end_ids"] = encoder_of(self.spec).end_ids()
        self.splits = {name: split for name, split in self.splits.items() if split.tokens}
        self.spec["length"] = self._choose_length(model)
        self._cut()
        for split in self.splits.values():
            lengths = np.array([len(each.ids) for each in split.tokens])
            split.rows = fill_rows(lengths, self.spec["length"])
        self._describe()

    def chunks(self, split: _Split) -> Iterator[dict[str, np.ndarray]]:
        length = self.spec["length"]
        step = _TOKENS_AT_ONCE // length
        for first in range(0, len(split.rows), step):
            rows = split.rows[first : first + step]
            ids = np.full((len(rows), length), self.spec["pad_id"], np.int32)
            counts, starts = np.zeros(ids.shape, bool), np.zeros(ids.shape, np.int32)
            for number, row in enumerate(rows):
                start = 0
                for example in (split.tokens[index] for index in row):
                    end = start + len(example.ids)
                    ids[number, start:end], counts[number, start:end] = example
                    starts[number, end : end + 1] = start = end
            positions = np.arange(length, dtype=np.int32) - np.maximum.accumulate(starts, axis=1)
            labels = np.where(counts, ids, np.int32(IGNORED))
            yield {"x/input_ids": ids, "x/position_ids": positions, "y": labels}

    def _read(self) -> list[Path]:
        tables = [file for file in self._files if suffix_of(file.name) in TABLE_SUFFIXES]
        # A folder's notes and licence are no examples.
        own = [file for file in tables if suffix_of(file.name) != ".txt"] or tables
        if not own:
            seen = f"only {some_of([f.name for f in self._files])}" if self._files else "no files"
            fix = "Pass JSON Lines, JSON, CSV or Parquet."
            raise TpufitError("no-examples", f"Found no chats in {self._source}: {seen}.", fix)
        by_split = files_by_split(self._source, chat_files(own))
        for name, files in by_split.items():
            for file in files:
                self._read_file(file, name, may_split=len(by_split) == 1)
        if self._source.is_dir():
            self._report.offer(self._source, tables)
        return sorted(self._report.used)

    def _read_file(self, file: Path, split: str, may_split: bool) -> None:
        records = read_records(file, self._columns, self._options.encoding)
        keys = [*{k: 0 for each in records.records if isinstance(each, dict) for k in each}]
        by_number = {str(number): key for number, key in enumerate(keys, 1)}
        self._columns = [n if n in keys else by_number.get(n, n) for n in self._columns]
        table, named = records.plain_cells(), self._options.id_column
        ids = table.column(named) if named and split == TRAIN else id_column(table, named)
        names = row_ids(table, ids, len(self.splits[split].sources))
        splitting = next(iter(table.find(SPLIT_NAMES)), None) if may_split else None
        splits = [split] * len(names)
        if splitting is not None:
            stated = {cell: split_named(cell) or "" for cell in set(table.values(splitting))}
            if all(stated.values()) and TRAIN in stated.values():
                splits = [stated[cell] for cell in table.values(splitting)]
            else:
                splitting = None
        found, bad = [], []
        fields: set[str] = set()
        for number, (name, record) in enumerate(zip(names, records.records, strict=True)):
            try:
                chat = to_chat(record, records.where(number), self._columns)
            except TpufitError as error:
                bad.append((splits[number], name, error))
            else:
                found.append((splits[number], _Source(name, chat)))
                fields.update(chat.fields)
        if any(to == "test" for to, *_ in bad) and all(to != "test" for to, _ in found):
            self._report.notes.append(
                f"The test examples of {file.name} have no answers and are left out; "
                "tpufit predict takes them as they are."
            )
            bad = [each for each in bad if each[0] != "test"]
        self.bad += [(name, error) for _, name, error in bad]
        for to, source in found:
            self.splits[to].sources.append(source)
        self._report.used.add(file)
        if split == TRAIN and ids is not None:
            self._id_title = table.header[ids]
        fields.update(plain_name(table.header[c]) for c in (ids, splitting) if c is not None)
        if found and (unused := [key for key in keys if key and plain_name(key) not in fields]):
            self._report.unused_columns[file.name] = unused

    def _check(self, skip_bad: bool) -> None:
        good = sum(len(split.sources) for split in self.splits.values())
        has_training = bool(self.splits[TRAIN].sources)
        if self.bad and not (skip_bad and has_training):
            error, others = self.bad[0][1], len(self.bad) - 1
            fix = f"Nothing was written. {error.fix}"
            fix += f" {counted(others, 'more example')} cannot be used either." if others else ""
            if has_training:
                fix += f" With {option('skip_bad', True)}, the other {good:,} would be packed."
            raise TpufitError(error.code, error.message, fix)
        if not has_training:
            raise TpufitError("no-examples", f"{self._source} has no examples.", "Check the file.")

    def _make_spec(self, model: LanguageModel, files: Sequence[Path]) -> FeatureSpec:
        chats = [source.chat for source in self.splits[TRAIN].sources]
        forms = Counter(chat.form for chat in chats if chat.form != TEXT)
        settings = {}
        # Such a template opens each answer with empty reasoning, unless the prompt has it already.
        if "enable_thinking" in (model.fields["chat_template"] or "") and forms:
            turns = (turn for chat in chats for turn in chat.messages)
            settings["enable_thinking"] = any(reasoning_in(t) for t in turns if is_counted(t))
        return new_spec(
            "chat",
            task=GENERATE,
            form=forms.most_common(1)[0][0] if forms else TEXT,
            id_column=self._id_title,
            text_columns=self._columns,
            formats=sorted({"parquet", "xlsx"} & {suffix_of(f.name)[1:] for f in files}),
            template_options=settings,
            **model.fields,
        )

    def _tokenise(self, executor: Any) -> None:
        total, doubts = sum(len(each.sources) for each in self.splits.values()), defaultdict(list)
        step = _CHATS_AT_ONCE if executor is None else _CHATS_A_TASK
        batches = [
            (split, split.sources[first : first + step])
            for split in self.splits.values()
            for first in range(0, len(split.sources), step)
        ]
        for split in self.splits.values():
            split.sources = []
        tasks = (functools.partial(_tokenised, self.spec, batch) for _, batch in batches)
        results = (
            (task() for task in tasks)
            if executor is None
            else Workers(executor).run_in_order(tasks)
        )
        with Progress("Tokenising", total, "examples") as progress:
            for (split, batch), (outcomes, doubted) in zip(batches, results, strict=True):
                for source, outcome in zip(batch, outcomes, strict=True):
                    if isinstance(outcome, TpufitError):
                        self.bad.append((source.id, outcome))
                    else:
                        split.sources.append(source)
                        split.tokens.append(outcome)
                for doubt, where in doubted:
                    doubts[doubt].append(where)
                progress.advance(len(batch))
        for doubt, places in doubts.items():
            examples = f"{counted(places, 'example')} ({places[0]}{' and on' * bool(places[1:])})"
            self._report.notes.append(f"Warning: {doubt.format(examples)}")

    def _choose_length(self, model: LanguageModel) -> int:
        lengths = [len(each.ids) for split in self.splits.values() for each in split.tokens]
        most, length = model.most_positions, self._options.length
        if length is None:
            usual = np.percentile(lengths, _COVERED_PERCENT)
            *shorter, longest = (min(n, most or n) for n in _DEFAULT_LENGTHS)
            fitting = (n for n in shorter if n >= usual and not _is_wasteful(lengths, n))
            return next(fitting, longest)
        if most and length > most:
            seen = f"{option('length')} is {length:,}, but {self.spec['model']} reads {most:,}."
            raise TpufitError("bad-argument", seen, f"Pass {option('length', most)} or less.")
        return length

    def _cut(self) -> None:
        length, cut, lost = self.spec["length"], 0, []
        everything = [each for split in self.splits.values() for each in split.tokens]
        longest = max(len(each.ids) for each in everything)
        beyond = sum(np.count_nonzero(each.counts[length:]) for each in everything)
        for name, split in self.splits.items():
            cut += sum(len(each.ids) > length for each in split.tokens)
            kept = [each.counts[:length].any() for each in split.tokens]
            lost += [s.chat.where for s, keep in zip(split.sources, kept, strict=True) if not keep]
            if name == TRAIN and not any(kept):
                least = min(int(each.counts.argmax()) for each in split.tokens)
                raise TpufitError(
                    "no-examples",
                    f"{option('length', length)} cuts every example before its answer: the "
                    f"shortest prompt has {least:,} tokens, and the longest example {longest:,}.",
                    f"Nothing was written. Pass a greater {option('length')}.",
                )
            split.sources = list(itertools.compress(split.sources, kept))
            split.tokens = [
                Tokens(each.ids[:length], each.counts[:length]) if len(each.ids) > length else each
                for each in itertools.compress(split.tokens, kept)
            ]
        self.splits = {name: split for name, split in self.splits.items() if split.tokens}
        self._report.chats = {"cut": cut, "no_answer": lost, "longest": longest}
        self._report.notes.append(
            f"{option('length', length)} cuts {cut:,} of {counted(everything, 'example')}; "
            f"the longest has {counted(longest, 'token')}."
            + f" That leaves out {beyond:,} of the tokens that count."
            * bool(beyond)
        )
        if lost:
            self._report.notes.append(
                f"Left out {counted(lost, 'example')} with no answer left after the cut: "
                f"{'; '.join(lost[:3])}{f'; the rest are in {REPORT_FILE}' if lost[3:] else ''}."
            )

    def _describe(self) -> None:
        train, report, spec = self.splits[TRAIN], self._report, self.spec
        total = sum(len(split.tokens) for split in self.splits.values())
        fields = ", ".join(f"`{name}`" for name in train.sources[0].chat.fields[:2])
        total += len(report.chats["no_answer"])
        report.found = f"{counted(total, 'example')} in {self._source}, from {fields}"
        report.notes.insert(0, _describe_layout(spec))
        if len(self.splits) > 1:
            sizes = ", ".join(f"{name} {len(each.tokens):,}" for name, each in self.splits.items())
            report.notes.append(f"Splits: {sizes}.")
        tokens = sum(len(each.ids) for each in train.tokens)
        answers = sum(np.count_nonzero(each.counts) for each in train.tokens)
        filled = tokens / (len(train.rows) * spec["length"])
        report.notes.append(
            f"{counted(train.tokens, 'training example')} in {counted(train.rows, 'row')} of "
            f"{spec['length']:,} tokens, {filled:.1%} full. "
            f"{answers:,} of the {tokens:,} tokens count in the loss."
        )
        if tokens < _FULL_ENOUGH * spec["length"] * (len(train.rows) - 1):
            report.notes.append(
                f"Few examples fit a row. A greater {option('length')} wastes less."
            )
        example = _marked(spec, train.tokens[0])
        report.chats |= {"examples": len(train.tokens), "rows": len(train.rows), "tokens": tokens}
        report.chats |= {"counted_tokens": int(answers), "filled": filled, "example": example}
        lines = "".join(f"\n    {line}" for line in example.split("\n"))
        report.notes.append(
            f"The first example, with the tokens that count in {' '.join(_MARKS)}:{lines}"
        )
        report.say_findings()


def pack_chats(
    source: Path,
    files: Sequence[Path],
    out: Path,
    options: RawOptions,
    report: PackReport,
    *,
    skip_bad: bool,
    overwrite: bool,
    executor: Any = None,
) -> Dataset:
    plan = _Plan(source, files, options, report)
    plan.make(skip_bad=skip_bad, executor=executor)
    rows = sum(len(split.rows) for split in plan.splits.values())
    with DatasetWriter(out, expected=rows, overwrite=overwrite) as writer:
        for name, error in plan.bad:
            writer.skip(name, error.message)
        for name, split in plan.splits.items():
            writer.begin_split("" if name == TRAIN else name)
            for chunk in plan.chunks(split):
                writer.add_rows(chunk)
        writer.finish(features=plan.spec, report=report.to_json(writer.skipped))
    say_skipped(writer.skipped)
    return Dataset(out)


def preview_chats(
    source: Path, files: Sequence[Path], options: RawOptions, report: PackReport
) -> dict[str, Any]:
    plan = _Plan(source, files, options, report)
    plan.make(skip_bad=True)
    train = plan.splits[TRAIN]
    sample = [
        {
            "id": train.sources[index].id,
            "source": train.sources[index].chat.where,
            "x": f"{len(ids):,} tokens, of which {counts.sum():,} count",
            "label": encoder_of(plan.spec).decode(ids[counts])[:80],
            "problem": None,
        }
        for index in spread(len(train.tokens))
        for ids, counts in [train.tokens[index]]
    ]
    problems = [Skipped(name, error.message) for name, error in plan.bad]
    sample += [
        {"id": name, "source": str(source), "x": "", "label": None, "problem": reason}
        for name, reason in problems[:5]
    ]
    sizes = {name: len(split.rows) for name, split in plan.splits.items()}
    described = describe_plan(sizes, plan.spec, None, sample, report)
    return described | {"skipped": [each._asdict() for each in problems]}


def _tokenised(
    spec: FeatureSpec, sources: Sequence[_Source]
) -> tuple[list[Tokens | TpufitError], list[tuple[str, str]]]:
    """The tokens of each chat or why it has none, and each doubt with its place."""
    encoder, outcomes, doubts = encoder_of(spec), dict[int, Tokens | TpufitError](), []
    for first in range(0, len(sources), _CHATS_AT_ONCE):
        written = {}
        for number, (_, chat) in enumerate(sources[first : first + _CHATS_AT_ONCE], first):
            try:
                written[number] = encoder.write(chat)
            except TpufitError as error:
                if error.code != BAD_FILE:
                    raise
                outcomes[number] = error
        chats = [sources[number].chat for number in written]
        outcomes.update(zip(written, encoder.encode(chats, [*written.values()]), strict=True))
        for chat, (text, _) in zip(chats, written.values(), strict=True):
            doubts += [(doubt, chat.where) for doubt in encoder.template.doubts(chat, text)]
    return [outcomes[number] for number in range(len(sources))], doubts


def _is_wasteful(lengths: Sequence[int], width: int) -> bool:
    """Whether rows of `width` leave more empty than the last of them explains."""
    cut = np.minimum(lengths, width)
    return cut.sum() < _FULL_ENOUGH * width * (len(fill_rows(cut, width)) - 1)


def _named_columns(options: RawOptions) -> list[str]:
    asks, answers = options.text_column or (), options.label_column or ()
    if len(asks) > 1 or len(answers) > len(asks):
        raise TpufitError(
            "bad-argument",
            f"The columns are {list(asks)} for the prompt and {list(answers)} for the answer.",
            f"Name one with {option('text_column')} and one with {option('label_column')}, or the "
            "first alone for plain text.",
        )
    return [*asks, *answers]


def _describe_layout(spec: FeatureSpec) -> str:
    if spec["form"] == TEXT:
        named = f"{option('text_column')} and {option('label_column')}"
        return (
            f"Plain text, so every token counts. For prompts and answers, name them with {named}."
        )
    if spec["chat_template"] is None:
        how = "under Alpaca's headings" if spec["form"] == ALPACA else "on a new line"
        return f"{spec['model']} has no chat template, so each answer follows its prompt {how}."
    settings = "".join(f", with {key}={value}" for key, value in spec["template_options"].items())
    return f"Through the chat template of {spec['model']}{settings}."


def _marked(spec: FeatureSpec, example: Tokens) -> str:
    """Decoded from the tokens, so that it shows what is stored. A long stretch is shortened."""
    encoder, pieces, done = encoder_of(spec), [], 0
    ends = [*(np.flatnonzero(np.diff(example.counts)) + 1), len(example.ids)]
    for end in ends:
        # A stretch decoded by itself would lose the space that it starts with.
        text = encoder.decode(example.ids[:end])
        piece, done, half = text[done:], len(text), _SHOWN_CHARACTERS // 2
        if len(piece) > _SHOWN_CHARACTERS:
            piece = f"{piece[:half]} [...] {piece[-half:]}"
        pieces.append(piece.join(_MARKS) if example.counts[end - 1] else piece)
    return "".join(pieces).rstrip("\n")
