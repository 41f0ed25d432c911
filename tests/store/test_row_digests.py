"""The fingerprint of a dataset with digests follows its rows, and not its shards."""

from pathlib import Path

import numpy as np
import pytest
from support.datasets import write

import tpufit
from tpufit.store.row_digests import known_by_files

# Shards of a few rows take bits, bytes or floats, as their values allow.
X = np.repeat(np.float32([0, 1, 2, 200, 0.5, -0.0, 1, 1]), 128).reshape(8, 128)
IDS = list("abcdefgh")


def fingerprint(out, x=X, ids=IDS, **options):
    return write(out, {"x": x, "y": np.arange(8)}, ids, digests=True, **options).fingerprint()


@pytest.mark.parametrize("shard_bytes", [1, 600, 1100, 1 << 20])
def test_every_cut_gives_the_value_that_runs_have_stored(tmp_path, shard_bytes):
    assert fingerprint(tmp_path / "out", shard_bytes=shard_bytes) == "d7dfb263db3692b7"


def test_the_stored_format_opens_with_that_value():
    dataset = tpufit.Dataset(Path(__file__).parents[1] / "fixtures/digests-v1")
    np.testing.assert_array_equal(dataset.read(np.arange(8))["x"], X)
    assert dataset.fingerprint() == "d7dfb263db3692b7"


def test_any_change_to_the_rows_changes_it(tmp_path):
    changes = [{}, {"x": X[::-1]}, {"x": X + 0.0}, {"x": X.reshape(8, 2, 64)}, {"ids": IDS[::-1]}]
    changes += [{"x": X[::-1], "ids": None}, {"ids": None}]
    found = {fingerprint(tmp_path / str(n), **change) for n, change in enumerate(changes)}
    assert len(found) == len(changes)


def test_the_files_are_those_of_a_dataset_without_digests(tmp_path):
    plain = write(tmp_path / "plain", {"x": X, "y": np.arange(8)}, IDS).fingerprint()
    with known_by_files():
        assert fingerprint(tmp_path / "out") == plain
