"""A small convolutional network for photos in class folders."""

import math

import keras
import numpy as np
from keras import layers
from sklearn.model_selection import train_test_split

import tpufit


def small_cnn(context: "tpufit.BuildContext") -> keras.Model:
    x = inputs = keras.Input(context.input_spec.shape)
    x = layers.Rescaling(1 / 127.5, offset=-1)(x)
    for stage, filters in enumerate((32, 64, 128, 128)):
        strides = 2 if stage == 0 and x.shape[1] >= 48 else 1
        x = layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
        if stage < 3 and min(x.shape[1:3]) > 4:
            x = layers.MaxPooling2D()(x)
    x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
    outputs = layers.Dense(len(context.classes or ()), activation="softmax", dtype="float32")(x)
    return keras.Model(inputs, outputs)


def flip(example: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {"x": example["x"][:, ::-1]} if rng.random() < 0.5 else example


def photos(dataset: "tpufit.Dataset", *, epochs: int = 10, batch_size: int = 32) -> "tpufit.Job":
    indices = np.arange(len(dataset))
    labels = dataset.read(indices, ["y"])["y"]
    train, validation = train_test_split(indices, test_size=0.15, stratify=labels, random_state=0)
    steps = epochs * math.ceil(len(train) / batch_size)

    def build(context: "tpufit.BuildContext") -> keras.Model:
        model = small_cnn(context)
        schedule = keras.optimizers.schedules.CosineDecay(
            1e-4, steps - steps // 10, warmup_target=3e-3, warmup_steps=steps // 10
        )
        model.compile(
            keras.optimizers.AdamW(schedule),
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
        return model

    return tpufit.Job(
        model=build,
        data=dataset.subset(train),
        validation=dataset.subset(validation),
        batch_size=batch_size,
        epochs=epochs,
        augment=flip,
    )
