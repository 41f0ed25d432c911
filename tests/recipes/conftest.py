"""A tokenizer and checkpoints of a few kilobytes, in the layouts that real ones have."""

import json
import shutil
import string
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoints"


@pytest.fixture(scope="session")
def checkpoints():
    return FIXTURES


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """A checkpoint's folder with a vocabulary that spells out all but a few words."""
    folder = tmp_path_factory.mktemp("tiny") / "bert"
    shutil.copytree(FIXTURES / "bert", folder)
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    words += [*".,?<>'-", "the", "is", "where", "key", "good", "bad", "in", "of"]
    assert len(words) <= json.loads((folder / "config.json").read_text())["vocab_size"]
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder
