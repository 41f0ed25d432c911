"""Cut a question and its context into overlapping windows of token ids."""

from typing import Any, NamedTuple

import numpy as np

from tpufit.features.tokenizing import load_tokenizer

NO_ANSWER = (0, 0)
_LONGEST_QUESTION = 64


class Windows(NamedTuple):
    """The windows of one question.

    Attributes:
        ids: `[windows, length]`: each has the question, a stretch of the context, and padding.
        characters: `[windows, length, 2]`: where each token starts and ends in the context, or
            -1 if it is not from the context.
    """

    ids: np.ndarray
    characters: np.ndarray

    def positions(self, start: int, end: int) -> np.ndarray:
        """The first and last token of these characters in each window that holds them all."""
        starts, ends = self.characters[..., 0], self.characters[..., 1]
        touches = (starts < end) & (ends > start)
        positions = np.tile(np.array(NO_ANSWER, np.int32), (len(self.ids), 1))
        if not touches.any():
            return positions
        # An answer may begin or end with characters that the tokenizer drops.
        first, last = starts[touches].min(), ends[touches].max()
        for window, touched in enumerate(touches):
            (tokens,) = np.nonzero(touched)
            if tokens.size and (starts[window, tokens[0]], ends[window, tokens[-1]]) == (
                first,
                last,
            ):
                positions[window] = tokens[0], tokens[-1]
        return positions


def cut_windows(spec: dict[str, Any], question: str, context: str) -> Windows:
    tokenizer, length = load_tokenizer(spec), spec["length"]
    before, between, after = _special_tokens(tokenizer)
    asked = tokenizer.encode(question, add_special_tokens=False).ids
    head = [*before, *asked[: min(_LONGEST_QUESTION, length // 4)], *between]
    encoded = tokenizer.encode(context, add_special_tokens=False)
    tokens, offsets = encoded.ids, np.array(encoded.offsets, np.int32).reshape(-1, 2)

    room, overlap = length - len(head) - len(after), spec["overlap"]
    firsts = range(0, max(len(tokens) - overlap, 1), room - overlap)
    ids = np.full((len(firsts), length), spec["pad_id"], np.int32)
    characters = np.full((len(firsts), length, 2), -1, np.int32)
    for window, first in enumerate(firsts):
        stretch = tokens[first : first + room]
        row = [*head, *stretch, *after]
        ids[window, : len(row)] = row
        characters[window, len(head) : len(head) + len(stretch)] = offsets[first : first + room]
    return Windows(ids, characters)


def separator_id(spec: dict[str, Any]) -> int | None:
    """The token that ends the first text of a pair."""
    _, between, _ = _special_tokens(load_tokenizer(spec))
    return between[0] if between else None


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int], list[int]]:
    """What the tokenizer puts before, between and after the two texts of a pair."""
    pair = tokenizer.encode("a", "a")
    parts: tuple[list[int], list[int], list[int]] = ([], [], [])
    texts_seen = 0
    for token, text in zip(pair.ids, pair.sequence_ids, strict=True):
        if text is None:
            parts[texts_seen].append(token)
        else:
            texts_seen = text + 1
    return parts
