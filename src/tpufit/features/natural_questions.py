"""Natural Questions pages. Their answers count words; the model's text counts characters."""

import bisect
import itertools
import re
from typing import Any, NamedTuple

ANSWER_TYPES = ("none", "long", "short", "yes", "no")
_TAG = re.compile(r"</?[A-Z][^<>]*>")


class Words(NamedTuple):
    """Words `start` up to `end` of a page, written as the competition writes them."""

    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.start}:{self.end}"


class Annotation(NamedTuple):
    long: Words | None
    short: tuple[Words, ...]
    yes_no: str | None

    @property
    def answer_type(self) -> str:
        if self.yes_no:
            return self.yes_no.lower()
        return "short" if self.short else "long" if self.long else "none"

    def short_strings(self) -> list[str]:
        return [self.yes_no] if self.yes_no else [str(words) for words in self.short]


class Page:
    """The top-level candidates of a page as one `text`, without HTML but for their opening tags.

    A tag shows the model where a paragraph, table or list begins. To point at it is to choose
    that candidate as the long answer.
    """

    def __init__(self, document: str, candidates: list[dict[str, Any]]) -> None:
        words = document.split(" ")
        self.length = len(words)
        top_level = (c for c in candidates if c.get("top_level", True))
        self._candidates = sorted(self.words_of(candidate) for candidate in top_level)
        kept: set[int] = set()
        for start, end in self._candidates:
            kept.add(start)
            kept.update(n for n in range(start, end) if not _TAG.fullmatch(words[n]))
        self._numbers = sorted(kept)
        self._words = [words[number] for number in self._numbers]
        self._starts = [0, *itertools.accumulate(len(word) + 1 for word in self._words)]
        self.text = " ".join(self._words)

    def words_of(self, span: dict[str, Any]) -> Words:
        words = Words(int(span["start_token"]), int(span["end_token"]))
        if not 0 <= words.start < words.end <= self.length:
            raise ValueError(f"the span {words} is not within the page's {self.length} words")
        return words

    def target(self, annotation: Annotation) -> tuple[int, int] | None:
        """The characters that the model should point at, if the annotation has an answer."""
        if annotation.answer_type == "short":
            return self._characters(annotation.short[0])
        candidate = annotation.long and self._candidate_at(annotation.long.start)
        return self._characters(Words(candidate.start, candidate.start + 1)) if candidate else None

    def answers_at(self, start: int, end: int) -> tuple[Words | None, Words | None]:
        """The long and the short answer that characters `start` up to `end` stand for."""
        first, last = (bisect.bisect_right(self._starts, at) - 1 for at in (start, end - 1))
        candidate = self._candidate_at(self._numbers[first])
        if candidate is None or _TAG.fullmatch(self._words[first]):
            return candidate, None
        last = min(last, bisect.bisect_left(self._numbers, candidate.end) - 1)
        return candidate, Words(self._numbers[first], self._numbers[last] + 1)

    def _characters(self, words: Words) -> tuple[int, int] | None:
        first, after = (bisect.bisect_left(self._numbers, number) for number in words)
        return (self._starts[first], self._starts[after] - 1) if first < after else None

    def _candidate_at(self, word: int) -> Words | None:
        return next((c for c in self._candidates if c.start <= word < c.end), None)


def read_annotation(label: dict[str, Any], page: Page) -> Annotation:
    long, yes_no = label["long_answer"], str(label.get("yes_no_answer", "NONE")).upper()
    if yes_no not in ("NONE", "YES", "NO"):
        raise ValueError(f"yes_no_answer is {yes_no!r}")
    return Annotation(
        long=page.words_of(long) if int(long["start_token"]) >= 0 else None,
        short=tuple(page.words_of(span) for span in label.get("short_answers", ())),
        yes_no=None if yes_no == "NONE" else yes_no,
    )
