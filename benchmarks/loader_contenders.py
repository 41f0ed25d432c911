"""Each library's ways to feed a workload, as {label: function that starts the batches}.

The peers read from memory or a warm memory map and verify nothing. Every way is timed, and a
library's figure is that of its fastest.
"""

import itertools
from functools import partial

import cv2
import numpy as np
import simplejpeg
from loader_workloads import SIDE, read_series

from tpufit.hardware.detection import usable_cores

CORES = usable_cores()


def tpufit_ways(name, folder, batch_size, is_warm=True):
    import tpufit
    from tpufit.augment import Compose, RandomFlip, RandomResizedCrop

    augment = Compose(RandomResizedCrop(SIDE), RandomFlip()) if name in ("jpeg", "pixels") else None
    dataset = tpufit.Dataset(folder / "packed")
    # What the first epoch does; `first_epoch_rate` times it.
    if is_warm:
        dataset.verify()
        first_epoch = dataset.batches(batch_size, seed=1, augment=augment)
        for _ in range(-(-len(dataset) // batch_size)):
            next(first_epoch)
    return {"default": partial(dataset.batches, batch_size, seed=0, augment=augment)}


def _columns(folder, mmap_mode=None):
    return [np.load(path, mmap_mode) for path in sorted(folder.glob("column-*.npy"))]


class Crops:
    """OpenCV and TurboJPEG, which are faster than Pillow and torchvision's transforms."""

    def __init__(self, name, folder):
        cv2.setNumThreads(0)
        self.crops = np.load(folder / "crops.npy").tolist()
        is_jpeg = name == "jpeg"
        self.images = np.load(folder / "files.npy", None, True) if is_jpeg else _columns(folder)[0]

    def __len__(self):
        return len(self.crops)

    def __getitem__(self, number):
        index, top, left, height, width, flip = self.crops[number]
        image = self.images[index]
        if isinstance(image, bytes):
            image = simplejpeg.decode_jpeg(image, fastdct=True, fastupsample=True)
        image = cv2.resize(image[top : top + height, left : left + width], (SIDE, SIDE))
        return cv2.flip(image, 1) if flip else image


class _Rows:
    """`read` of each item, repeated so that no epoch ends, and no worker restarts, in a run."""

    def __init__(self, items, read=None):
        self.items, self.read = items, read

    def __len__(self):
        return 50_000

    def __getitem__(self, number):
        item = self.items[number % len(self.items)]
        return self.read(item) if self.read else item


class _WholeBatches:
    """One gather for each column of a batch, which is what makes small rows fast."""

    def __init__(self, take, columns, batch_size):
        order = np.random.default_rng(0).integers(len(columns[0]), size=(20_000, batch_size))
        self.take, self.columns, self.order = take, columns, order

    def __len__(self):
        return len(self.order)

    def __getitem__(self, number):
        return [self.take(column, self.order[number]) for column in self.columns]


def _from_bits(bits):
    return np.unpackbits(bits).astype(np.float32).reshape(128, 128, 128)


def _examples(name, folder):
    """{label: source of single examples}."""
    if name in ("jpeg", "pixels"):
        return {"OpenCV": Crops(name, folder)}
    if name == "dicom":
        cv2.setNumThreads(0)
        return {"pydicom": _Rows(sorted((folder / "series").iterdir()), read_series)}
    if name == "tokens":
        return {}
    sources = {"mapped rows": _Rows(np.asarray(_columns(folder, "c")[0]))}
    if name == "binary":
        sources["unpacked from bits"] = _Rows(np.load(folder / "bits.npy"), _from_bits)
    return sources


def _forever(make):
    return itertools.chain.from_iterable(make() for _ in itertools.count())


def torch_ways(name, folder, batch_size):
    import torch
    from torch.utils.data import DataLoader

    ways = {}
    for label, source in _examples(name, folder).items():
        for workers in (CORES,) if name in ("jpeg", "pixels", "dicom") else (0, CORES):
            loader = DataLoader(source, batch_size, shuffle=True, num_workers=workers)
            ways[f"{label}, {workers} workers"] = partial(_forever, loader.__iter__)
    if name in ("dense", "binary", "tokens"):
        batches = _WholeBatches(
            lambda column, rows: column.index_select(0, torch.from_numpy(rows)),
            list(map(torch.from_numpy, _columns(folder))),
            batch_size,
        )
        loader = DataLoader(batches, batch_size=None)
        ways["index_select in memory, 0 workers"] = partial(_forever, loader.__iter__)
    return ways


def grain_ways(name, folder, batch_size):
    import grain

    def start(dataset, threads):
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        return iter(dataset.to_iter_dataset(options))

    datasets = {
        label: grain.MapDataset.source(source).shuffle(seed=0).repeat().batch(batch_size)
        for label, source in _examples(name, folder).items()
    }
    if name in ("dense", "binary", "tokens"):
        batches = _WholeBatches(partial(np.take, axis=0), _columns(folder), batch_size)
        datasets["take in memory"] = grain.MapDataset.source(batches).repeat()
    return {
        f"{label}, {threads} threads": partial(start, dataset, threads)
        for label, dataset in datasets.items()
        for threads in ((0, CORES) if name == "tokens" else (CORES,))
    }


def tfdata_ways(name, folder, batch_size):
    if name == "dicom":
        return {}
    import tensorflow as tf

    def start(dataset):
        options = tf.data.Options()
        options.deterministic = False
        options.threading.max_intra_op_parallelism = 1
        return iter(dataset.prefetch(2).with_options(options))

    if name in ("jpeg", "pixels"):
        datasets = _tf_crops(tf, name, folder, batch_size)
    else:
        columns = tuple(map(tf.constant, _columns(folder)))
        order = tf.data.Dataset.range(len(columns[0])).shuffle(len(columns[0])).repeat()
        datasets = {
            "gather in memory": order.batch(batch_size).map(
                lambda rows: [tf.gather(column, rows) for column in columns], CORES
            )
        }
        if name != "tokens":
            rows = tf.data.Dataset.from_tensor_slices(columns).cache().shuffle(len(columns[0]))
            datasets["cached rows"] = rows.repeat().batch(batch_size, True, CORES)
    return {label: partial(start, dataset) for label, dataset in datasets.items()}


def _tf_crops(tf, name, folder, batch_size):
    crops = tf.data.Dataset.from_tensor_slices(np.load(folder / "crops.npy")).repeat()
    if name == "jpeg":
        images = tf.constant(np.load(folder / "files.npy", None, True).tolist())
    else:
        images = tf.constant(_columns(folder)[0])

    def example(crop):
        if name == "jpeg":
            image = tf.io.decode_and_crop_jpeg(
                images[crop[0]], crop[1:5], 3, fancy_upscaling=False, dct_method="INTEGER_FAST"
            )
        else:
            image = tf.slice(images[crop[0]], [crop[1], crop[2], 0], [crop[3], crop[4], 3])
        image = tf.cast(tf.image.resize(image, (SIDE, SIDE)), tf.uint8)
        return tf.cond(crop[5] > 0, lambda: tf.reverse(image, [1]), lambda: image)

    return {
        "autotuned": crops.map(example, tf.data.AUTOTUNE).batch(batch_size, True),
        f"{2 * CORES} calls": crops.map(example, 2 * CORES).batch(batch_size, True),
    }


CONTENDERS = {
    "tpufit": tpufit_ways,
    "tf.data": tfdata_ways,
    "torch": torch_ways,
    "Grain": grain_ways,
}
