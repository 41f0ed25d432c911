"""Small raw files with known content: images, DICOM series, videos and a tokenizer."""

import av
import numpy as np
import pydicom
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from tokenizers import Tokenizer, models, pre_tokenizers, processors

AXIAL = (1, 0, 0, 0, 1, 0)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "good", "bad", "film", "day", "café"]


def write_images(folder, *names):
    """Images whose pixels all equal the position of their name."""
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), shade).save(folder / name, "PNG")
    return folder


def labels_by_id(dataset):
    y = dataset.read(np.arange(len(dataset)), ["y"])["y"]
    return {name: dataset.classes[index] for name, index in zip(dataset.ids, y, strict=True)}


def write_slice(path, pixels, **tags):
    file = pydicom.Dataset()
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.SOPClassUID, file.SOPInstanceUID = MRImageStorage, generate_uid()
    file.set_pixel_data(pixels, "MONOCHROME2", tags.pop("BitsStored", 16))
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def write_series(folder, voxels, orientation=AXIAL, step=(0, 0, 2), **tags):
    """Slices `step` apart, under names and instance numbers that are in no useful order."""
    tags = {
        "SeriesInstanceUID": generate_uid(),
        "ImageOrientationPatient": list(orientation),
    } | tags
    for index, number in enumerate(np.random.default_rng(0).permutation(len(voxels))):
        write_slice(
            folder / f"Image-{number}.dcm",
            np.ascontiguousarray(voxels[index]),
            ImagePositionPatient=[float(index * along) for along in step],
            InstanceNumber=int(number),
            **tags,
        )
    return folder


def random_voxels(shape=(5, 6, 7), dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(0, 200, shape).astype(dtype)


def write_video(path, frames=20, codec="libx264", rotation=0, size=(32, 48)):
    """Frame n has the shade 10 n, and a white corner at the top left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        options = {"g": "4", "qmax": "10"} | ({} if codec == "mpeg4" else {"crf": "8"})
        stream = container.add_stream(codec, rate=10, options=options)
        stream.codec_context.height, stream.codec_context.width = size
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.full((*size, 3), 10 * number, np.uint8)
            pixels[:8, :8] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def write_tokenizer(folder):
    """A word's id is its place in WORDS. Like published files, it has lengths of its own."""
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=5)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
