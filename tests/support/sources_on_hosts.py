"""Train on each kind of Python source, and write down what this host saw come out.

python -m support.sources_on_hosts FOLDER COORDINATOR HOST_INDEX
"""

import json
import sys
from pathlib import Path

import numpy as np
from support import python_sources

import tpufit

JOBS = {
    "indexable": {"data": python_sources.Rows(), "batch_size": 12},
    "generator": {"data": python_sources.batches},
    "sequences": {"data": python_sources.sentences, "batch_size": 4},
    "cached": {"data": python_sources.examples, "batch_size": 12, "cache": "cache"},
}


def build(context):
    import keras

    inputs = keras.Input(context.input_spec.shape)
    mean = keras.ops.mean(inputs, axis=1, keepdims=True) / 100
    model = keras.Model(inputs, keras.layers.Dense(1)(mean))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def results(folder):
    found = {}
    for name, options in JOBS.items():
        if "cache" in options:
            options = options | {"cache": folder / options["cache"]}
        job = tpufit.Job(model=build, validation=options["data"], epochs=2, **options)
        tpufit.fit(job, folder / name, time_limit=0)
        run = tpufit.fit(job, folder / name)
        predicted = np.ravel(run.predict(options["data"])).tolist()
        found[name] = [run.step, *run.history["loss"], *run.history["val_loss"], *predicted]
    return found


if __name__ == "__main__":
    folder, coordinator, index = sys.argv[1:]
    tpufit.setup(simulate=2, coordinator=coordinator, hosts=2, host_index=int(index))
    Path(folder, f"host-{index}.json").write_text(json.dumps(results(Path(folder))))
