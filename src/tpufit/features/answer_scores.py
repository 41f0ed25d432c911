"""Score answers as SQuAD and Natural Questions do, in percent, and find the best threshold."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


class Attempt(NamedTuple):
    """An answer that is given if its `margin` over no answer is above the threshold.

    An empty `text` is never given, and empty `references` mean that there is no answer.
    """

    text: str
    margin: float
    references: Sequence[str]

    def given(self, threshold: float) -> str:
        return self.text if self.margin > threshold else ""


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(_words(answer) in _reference_words(references))


def word_f1(answer: str, references: Sequence[str]) -> float:
    def f1(ours: list[str], theirs: list[str]) -> float:
        shared = (Counter(ours) & Counter(theirs)).total()
        return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0

    return max(f1(_words(answer), words) for words in _reference_words(references))


def squad_scores(attempts: Sequence[Attempt], threshold: float) -> dict[str, float]:
    given = [(attempt.given(threshold), attempt.references) for attempt in attempts]
    scores = {
        "exact_match": 100 * float(np.mean([exact_match(*pair) for pair in given])),
        "f1": 100 * float(np.mean([word_f1(*pair) for pair in given])),
    }
    if all(attempt.references for attempt in attempts):
        return scores
    silent = np.array([word_f1("", attempt.references) for attempt in attempts])
    gains = np.array([word_f1(a.text, a.references) for a in attempts]) - silent
    thresholds, (gained,) = _sweep(attempts, gains)
    f1 = 100 * (silent.sum() + gained) / len(attempts)
    return scores | {"best_f1": float(f1.max()), "best_threshold": float(thresholds[f1.argmax()])}


def natural_questions_scores(
    long: Sequence[Attempt], short: Sequence[Attempt], thresholds: tuple[float, float]
) -> dict[str, float]:
    """F1 over exact spans: for the long answers, the short ones, and the two pooled."""
    scores, pooled = {}, np.zeros(3)
    for name, attempts, threshold in zip(("long", "short"), (long, short), thresholds, strict=True):
        given = [(attempt.given(threshold), attempt.references) for attempt in attempts]
        answerable = sum(bool(attempt.references) for attempt in attempts)
        right = sum(text in references for text, references in given)
        counts = np.array([right, sum(bool(text) for text, _ in given), answerable])
        pooled += counts
        candidates, (rights, answered) = _sweep(
            attempts, [a.text in a.references for a in attempts], [bool(a.text) for a in attempts]
        )
        swept = _span_f1(rights, answered, answerable)
        scores[f"{name}_f1"] = float(_span_f1(*counts))
        scores[f"best_{name}_f1"] = float(swept.max())
        scores[f"best_{name}_threshold"] = float(candidates[swept.argmax()])
    return {"f1": float(_span_f1(*pooled))} | scores


def _span_f1(right: np.ndarray, answered: np.ndarray, answerable: int) -> np.ndarray:
    return np.asarray(200 * right / np.maximum(answered + answerable, 1))


def _sweep(
    attempts: Sequence[Attempt], *values: Sequence[float] | np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each threshold that makes a difference, with the sum of `values` over the answers given."""
    margins = np.array([attempt.margin for attempt in attempts])
    levels = np.unique(margins[np.isfinite(margins)])[::-1]
    # Halfway between two margins, a threshold survives rounding and other hardware.
    thresholds = np.zeros(1)
    if levels.size:
        thresholds = np.r_[levels[0] + 1, (levels[:-1] + levels[1:]) / 2, levels[-1] - 1]
    order = np.argsort(-margins, kind="stable")
    counts = np.searchsorted(-margins[order], -thresholds)
    return thresholds, [np.r_[0, np.cumsum(np.asarray(v, float)[order])][counts] for v in values]


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _reference_words(references: Sequence[str]) -> list[list[str]]:
    return [words for words in map(_words, references) if words] or [[]]
