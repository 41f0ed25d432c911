"""TFRecord files of `tf.train.Example`, read and written without TensorFlow."""

from tpufit.data.tfrecord.finding import find_tfrecords
from tpufit.data.tfrecord.reading import pack_tfrecords
from tpufit.data.tfrecord.writing import check_output, write_tfrecords

__all__ = ["check_output", "find_tfrecords", "pack_tfrecords", "write_tfrecords"]
