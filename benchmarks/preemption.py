"""Kill a trainer again and again, then compare its result with an uninterrupted run.

    python benchmarks/preemption.py local|bucket [KILLS]

Each trainer is its own process, forked from a server that has only imported the libraries.
"""

import offline  # noqa: F401

# isort: split
import collections
import contextlib
import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ |= {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": "8"}

from support.buckets import emulated_bucket
from support.runs import examples_seen

from tpufit.data.order import shuffled_indices

STEPS_PER_EPOCH = 25


def train(folder, run_dir, epochs, pipe):
    """Report each step, then the result."""
    import keras
    from support import resumable_job

    import tpufit

    class Report(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            pipe.send(int(self.model.optimizer.iterations.numpy()))

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.99),
        keras.callbacks.ReduceLROnPlateau(patience=3, factor=0.95),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        Report(),
    ]
    job = resumable_job.job(
        folder, epochs=epochs, steps_per_epoch=STEPS_PER_EPOCH, callbacks=callbacks
    )
    with (folder / "output.txt").open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    run = tpufit.fit(job, run_dir, checkpoint_every=7)
    variables = run.model.variables + run.model.optimizer.variables
    digest = hashlib.sha256(b"".join(variable.numpy().tobytes() for variable in variables))
    log = (folder / "log.csv").read_text()
    pipe.send({"weights": digest.hexdigest(), "history": run.history, "CSV log": log})


def start(context, *arguments):
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(*arguments, theirs))
    process.start()
    theirs.close()
    return process, ours


def messages(pipe):
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield pipe.recv()


def result_of(process, pipe):
    *_, result = messages(pipe)
    process.join()
    return result


def kill_repeatedly(context, folder, run_dir, kills, is_saving):
    rng, tally, furthest = random.Random(0), collections.Counter(), 0
    for _ in range(kills):
        process, pipe = start(context, folder, run_dir, 10_000)
        number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        steps = messages(pipe)
        # One time in eight the signal comes during start-up or restore.
        if rng.random() > 1 / 8:
            furthest = max(furthest, *itertools.islice(steps, rng.randint(1, 24)))
        else:
            time.sleep(rng.uniform(0, 1.5))
        time.sleep(rng.uniform(0, 0.05))
        with contextlib.suppress(ProcessLookupError):  # Its output says why, below.
            os.kill(process.pid, number)
        furthest = max([furthest, *steps])
        process.join()
        if process.exitcode not in (75, -number):
            sys.exit(f"{(folder / 'output.txt').read_text()[-4000:]}\nExit code {process.exitcode}")
        tally[number.name] += 1
        tally["left a save unfinished"] += is_saving()
    return tally, furthest // STEPS_PER_EPOCH + 2


def has_unfinished_upload(bucket):
    names = [name.split("/") for name in bucket.contents() if "/checkpoints/" in name]
    started = {parts[2] for parts in names if parts[2]}
    return bool(started - {parts[2] for parts in names if parts[3:] == ["commit_success.txt"]})


def main(place, kills=50):
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        killed, steady = Path(scratch, "killed"), Path(scratch, "steady")
        os.environ["TPUFIT_CACHE"] = f"{scratch}/cache"
        bucket = stack.enter_context(emulated_bucket()) if place == "bucket" else None
        run_dir = f"{bucket.url}/run" if bucket else killed / "run"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["keras", "tpufit.training.fit"])

        def is_saving():
            return has_unfinished_upload(bucket) if bucket else any(run_dir.glob("*/*-tmp"))

        tally, epochs = kill_repeatedly(context, killed, run_dir, int(kills), is_saving)
        resumed = result_of(*start(context, killed, run_dir, epochs))
        uninterrupted = result_of(*start(context, steady, steady / "run", epochs))
        steps = epochs * STEPS_PER_EPOCH
        order = itertools.chain(*itertools.islice(shuffled_indices(70, 12, seed=0), steps))
        seen = {pair for pair in examples_seen(killed / "seen-0.txt") if pair[0] < steps * 12}
    verdicts = {name: resumed[name] == uninterrupted[name] for name in uninterrupted}
    verdicts["examples"] = seen == set(list(enumerate(order))[12:])
    print(f"{place}: {steps} steps, {dict(tally)}; identical: {verdicts}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
