"""Real trainers through the fake Cloud TPU service, with preemptions, refusals and a restart.

    python benchmarks/fleet.py                      # 15 jobs through 5 + 10 slots
    python benchmarks/fleet.py --jobs 1 --on-demand 0 --spot 1 --preemptions 2 --tpu v4-16

Nothing is timed. It fails unless every job ends with the weights of an uninterrupted run, the
limits hold throughout, and no resource is left.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import offline  # noqa: F401

TESTS = Path(__file__).resolve().parents[1] / "tests"
ZONES = ("us-central1-a", "europe-west4-b")
LAST_STEP = 24


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("jobs", 15), ("on-demand", 5), ("spot", 10), ("preemptions", 8)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tpu", default="v5e-8")
    options = parser.parse_args()
    sys.path.insert(0, str(TESTS))
    from support.buckets import emulated_bucket

    with tempfile.TemporaryDirectory() as scratch, emulated_bucket() as bucket:
        os.environ["TPUFIT_CACHE"] = f"{scratch}/cache"
        results = run_fleet(options, bucket, Path(scratch))
        results |= compare_with_uninterrupted_runs(options, bucket, Path(scratch))
    print(json.dumps(results, indent=1))
    assert results["finished"] == results["same weights"] == options.jobs
    assert results["most on-demand at once"] <= options.on_demand
    assert results["most spot at once"] <= options.spot
    assert results["supervisor restarts"] == 1
    assert not (results["duplicates"] or results["resources left"])


def run_fleet(options, bucket, folder):
    from support.tpu_machines import Machines
    from support.tpu_service import NO_CAPACITY, NO_QUOTA, fake_tpu_service

    import tpufit

    x = np.random.default_rng(0).normal(size=(64, 6)).astype("float32")
    tpufit.pack((x, x[:, :3].argmax(-1).astype("int32")), f"{bucket.url}/packed")
    (folder / "code").mkdir()
    shutil.copy(TESTS / "support" / "fleet_job.py", folder / "code" / "train.py")
    line = f"DATA={bucket.url}/packed PAUSE=0.5 SEED={{0}} code/train.py --out {{0}}\n"
    (folder / "jobs.txt").write_text("".join(map(line.format, range(options.jobs))))
    command = [sys.executable, "-m", "tpufit", "cloud", "run", "--jobs=jobs.txt", "--no-check"]
    command += [f"--on-demand={options.on_demand}", f"--spot-count={options.spot}", "--json"]
    command += [f"--tpu={options.tpu}", f"--out={bucket.url}/runs", "--checkpoint-every=8"]
    command += ["--poll=2", *(f"--zone={zone}" for zone in ZONES)]

    # The quota is above the counts, so that only tpufit keeps to them.
    quota = {(zone, spot): 20 for zone in ZONES for spot in (False, True)}
    with fake_tpu_service(quota, Machines(folder / "hosts"), tick_seconds=0.5) as api:
        ways = ("reply", "operation", "resource")
        api.refusals.extend([*((how, NO_CAPACITY) for how in ways), ("reply", NO_QUOTA)])
        report, counts = supervise_and_disturb(command, folder, api, bucket, options.preemptions)
        return {
            "finished": sum(job["state"] == "finished" for job in report["jobs"]),
            "resources created": len(api.created),
            "capacity errors": api.refused["other"],
            "quota errors": api.refused["quota"],
            **counts,
            "most on-demand at once": api.peak[False],
            "most spot at once": api.peak[True],
            "duplicates": len(api.duplicates),
            "resources left": len(api.resources),
        }


def supervise_and_disturb(command, folder, api, bucket, preemptions):
    """Preempt spot TPUs in mid-training, and kill the supervisor just after half of them."""
    from support.tpu_service import NO_CAPACITY

    def start():
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)

    def newest_step(resource):
        run = resource.node["metadata"]["tpufit-run"].removeprefix(f"{bucket.url}/")
        return max(bucket.saved_steps(run), default=0)

    rng, started_at, notices, restarts = random.Random(0), {}, [], 0
    supervisor = start()
    try:
        while supervisor.poll() is None:
            time.sleep(0.2)
            for resource in api.in_state("ACTIVE"):
                step = newest_step(resource)
                has_advanced = started_at.setdefault(resource.name, step) < step < LAST_STEP - 4
                if resource.spot and has_advanced and len(notices) < preemptions:
                    notices.append(len(notices) % 2 == 1)
                    api.preempt(resource, notice=notices[-1], suspend=rng.random() < 0.7)
                    if rng.random() < 0.4:
                        api.refusals.append(("operation", NO_CAPACITY))
            if not restarts and len(notices) >= preemptions // 2:
                supervisor.kill()
                supervisor.communicate()
                supervisor, restarts = start(), 1
        report = json.loads(supervisor.communicate()[0])
    finally:
        supervisor.kill()
    return report, {
        "preemptions with notice": sum(notices),
        "preemptions without": len(notices) - sum(notices),
        "supervisor restarts": restarts,
    }


def compare_with_uninterrupted_runs(options, bucket, folder):
    """Bit for bit on one host. Several hosts add their gradients in another order."""
    import tpufit
    from tpufit.hardware.catalogue import find_slice

    tpufit.setup(simulate=1)
    from support import fleet_job

    tolerance, same = 0 if find_slice(options.tpu).hosts == 1 else 1e-5, 0
    for seed in range(options.jobs):
        job = fleet_job.job(f"{bucket.url}/packed", seed)
        assert bucket.saved_steps(f"runs/{seed}")[-1] == LAST_STEP
        runs = [tpufit.fit(job, run) for run in (f"{bucket.url}/runs/{seed}", folder / str(seed))]
        pairs = zip(*(run.model.get_weights() for run in runs), strict=True)
        same += all(np.abs(ours - theirs).max() <= tolerance for ours, theirs in pairs)
    return {"same weights": same}


if __name__ == "__main__":
    main()
