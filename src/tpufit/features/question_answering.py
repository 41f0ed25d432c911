"""The kind "question_answering": a question becomes windows, each with where its answer lies."""

import zlib
from pathlib import Path

import numpy as np

from tpufit.errors import TpufitError, check_count
from tpufit.features.answer_windows import NO_ANSWER, Windows, cut_windows
from tpufit.features.natural_questions import ANSWER_TYPES, Annotation, Page
from tpufit.features.questions import Line, Question, layout_of, locate_questions, read_questions
from tpufit.features.spec import Example, FeatureSpec, new_spec
from tpufit.features.tokenizing import TOKENIZERS, tokenizer_fields

SEVERAL_ROWS = True
_DEFAULT_LENGTH, _SHORTEST_LENGTH = 384, 32
# A Wikipedia page has dozens of windows, and nearly all are without an answer.
_SHARE_OF_EMPTY_WINDOWS = 0.03


def recognises(path: Path) -> bool:
    return layout_of(path) is not None


def make_spec(
    path: Path, *, tokenizer: str | None = None, length: int | None = None
) -> FeatureSpec:
    length = check_count("length", _DEFAULT_LENGTH if length is None else length, _SHORTEST_LENGTH)
    questions = read_questions(path)
    first = next(questions, None)
    if first is None:
        raise TpufitError("no-examples", f"{path} holds no questions.", "Check the file.")
    unanswerable = first.page is not None or not first.answers
    return new_spec(
        "question_answering",
        task="span" if first.is_labelled else None,
        length=length,
        overlap=length // 3,
        unanswerable=unanswerable or any(not question.answers for question in questions),
        **tokenizer_fields(tokenizer),
    )


def find(spec: FeatureSpec, path: Path) -> list[Example]:
    return [Example(*located) for located in locate_questions(path)]


def extract(spec: FeatureSpec, raw: Question | Line) -> dict[str, np.ndarray]:
    """The rows to train on. Prediction goes through `answering.answer_file`."""
    question = raw.read() if isinstance(raw, Line) else raw
    windows = cut_windows(spec, question.text, question.context)
    if spec["task"] is None:
        rows = {"x": windows.ids}
    elif question.page is not None and question.annotations:
        rows = _page_rows(question.id, question.page, question.annotations, windows)
    elif question.answers is not None:
        rows = {"x": windows.ids, "y": windows.positions(*(question.answers or [NO_ANSWER])[0])}
    else:
        raise TpufitError(
            "bad-file",
            f"Question {question.id} has no labels, though the first question has.",
            "Give it its answers, or remove it.",
        )
    article = zlib.crc32(question.article.encode(errors="replace")) >> 1
    return rows | {"group": np.full(len(rows["x"]), article, np.int32)}


def requirements(spec: FeatureSpec) -> list[str]:
    return [TOKENIZERS]


def _page_rows(
    identifier: str, page: Page, annotations: tuple[Annotation, ...], windows: Windows
) -> dict[str, np.ndarray]:
    annotation = next((a for a in annotations if a.answer_type != "none"), annotations[0])
    positions = windows.positions(*(page.target(annotation) or NO_ANSWER))
    holds_answer = positions[:, 1] > 0
    draws = np.random.default_rng(zlib.crc32(identifier.encode())).random(len(positions))
    kept = holds_answer | (draws < _SHARE_OF_EMPTY_WINDOWS)
    if not kept.any():
        kept[draws.argmin()] = True
    types = holds_answer * np.int32(ANSWER_TYPES.index(annotation.answer_type))
    return {"x": windows.ids[kept], "y/span": positions[kept], "y/answer_type": types[kept]}
