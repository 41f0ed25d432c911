"""Decoding once gives the batches of decoding each time."""

import gc
import itertools
import threading

import numpy as np
import pytest
import simplejpeg
from support.datasets import encode, write, write_photos

import tpufit
from tpufit.augment import Compose, RandomColor, RandomFlip, RandomResizedCrop
from tpufit.data.source import BatchLayout
from tpufit.store import kept_images
from tpufit.store.encoded_images import EncodedImage
from tpufit.store.kept_images import LIMIT_VARIABLE, Shelf

CROP = Compose(RandomResizedCrop(8), RandomFlip())


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Noise, in which any other way of decoding shows."""
    rng = np.random.default_rng(0)

    def noise(height=131, width=117):
        return rng.integers(0, 256, (height, width, 3), np.uint8)

    whole = encode(noise())
    images = [
        *(encode(noise(), subsampling=sampling) for sampling in (0, 1, 2)),
        encode(noise(), progressive=True),
        encode(noise(), restart_marker_rows=1),
        encode(noise(), mode="L"),
        encode(noise(), mode="CMYK"),
        encode(noise(), "PNG"),
        encode(noise(90, 3)),
        whole._replace(content=whole.content[:-2] + b"stray\xff\xd9"),
    ]
    arrays = {"x": images, "y": np.arange(len(images), dtype=np.int32)}
    return write(tmp_path_factory.mktemp("awkward") / "out", arrays).path


@pytest.fixture
def decodes(monkeypatch):
    """The thread of each call, since the loaders of earlier tests may be finishing their tasks."""
    calls, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a: calls.append(threading.get_ident()) or decode(*a)
    )
    return calls


def overwrite(example, rng):
    example["x"] += 1
    return {"x": example["x"][:3, :3]}


def pixels(source, augment, count=12):
    batches = itertools.islice(source.batches(10, seed=1, augment=augment), count)
    return np.stack([batch["x"] for batch in batches])


@pytest.mark.parametrize("limit", ["1GB", "100kB"])
@pytest.mark.parametrize(
    ("size", "augment"),
    [
        (None, CROP),
        (None, Compose(RandomResizedCrop(1), RandomColor())),
        (None, overwrite),
        (20, None),
        (20, overwrite),
    ],
)
def test_the_batches_are_the_same(awkward, monkeypatch, limit, size, augment):
    def read(limit):
        monkeypatch.setenv(LIMIT_VARIABLE, limit)
        dataset = tpufit.Dataset(awkward)
        return pixels(dataset.resized(size) if size else dataset, augment)

    assert np.array_equal(read(limit), read("0"))


def test_later_epochs_decode_nothing(tmp_path, decodes):
    photos, augment = write_photos(tmp_path / "out"), RandomResizedCrop(64)
    fill, _ = photos.subset(range(12))._filling(0, augment)
    rows, out = np.arange(12), {"x": np.empty((12, 64, 64, 3), np.uint8), "y": np.empty(12)}
    decodes.clear()
    for epoch in range(3):
        fill(rows, rows + 12 * epoch, out)
    assert decodes.count(threading.get_ident()) == 12
    assert isinstance(next(photos.stored_examples(rows))["x"], EncodedImage)


def test_one_pass_in_order_keeps_nothing_and_validation_does(tmp_path):
    photos = write_photos(tmp_path / "out")
    resized, kept = photos.resized(16), []
    for _ in range(2):
        list(resized.in_order(BatchLayout.whole(5)))
        kept.append(len(photos._stored["x"]._shelf.pixels))
    assert kept == [0, 12]


def test_datasets_share_the_limit_and_give_it_back(awkward, monkeypatch, capsys):
    monkeypatch.setattr(kept_images, "usable_memory", lambda: 800_000)
    monkeypatch.setattr(Shelf, "_all", type(Shelf._all)())
    datasets = [tpufit.Dataset(awkward) for _ in range(2)]
    for dataset in datasets:
        with kept_images.keeping():
            dataset.resized(100).read(range(4))
    assert 150_000 < sum(shelf.size for shelf in Shelf._all) <= 200_000
    assert capsys.readouterr().err.count(LIMIT_VARIABLE) == 1
    del dataset, datasets
    gc.collect(0)
    assert not Shelf._all
    with kept_images.keeping():
        (later := tpufit.Dataset(awkward)).resized(100).read(range(4))
    assert len(later._stored["x"]._shelf.pixels) == 4


def test_a_limit_that_is_no_size_is_refused(awkward, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "half")
    with pytest.raises(tpufit.TpufitError, match=f"{LIMIT_VARIABLE} is 'half'"):
        pixels(tpufit.Dataset(awkward), CROP)
