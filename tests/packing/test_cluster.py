"""Packing in pieces: on a real Dask cluster of processes, and through plain executors."""

import gzip
import json
import os
import shutil
import signal
import socket
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
from support.buckets import emulated_bucket
from support.commands import invoke_json
from support.datasets import contents, encode, gradient, reseal
from support.language_models import chats, write_jsonl
from support.models import classifier, table
from support.raw_files import (
    random_voxels,
    write_images,
    write_series,
    write_tokenizer,
)
from support.runs import saved_steps

import tpufit
from tpufit import Dataset, TpufitError, pack
from tpufit.features.tfrecord.framing import frame
from tpufit.features.tfrecord.wire_format import serialize_example
from tpufit.packing import chats as chat_packing
from tpufit.packing import part_writing, piece_writing, stretches
from tpufit.packing.cluster import Workers
from tpufit.packing.tfrecord import spans

NAMES = [
    f"{split}/{kind}/{split}{kind}{number}.png"
    for split, count in (("train", 9), ("val", 3))
    for kind in ("cat", "dog")
    for number in range(count)
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(piece_writing, "_LEAST_PIECE_BYTES", 1)
    monkeypatch.setattr(part_writing, "_MOST_FILES_A_TASK", 4)


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", *NAMES)


@pytest.fixture
def decoded(monkeypatch):
    """The raw examples that this process decodes."""
    extract, raws = stretches.extract_task, []
    monkeypatch.setattr(
        stretches, "extract_task", lambda *task: raws.extend(task[2]) or extract(*task)
    )
    return raws


class Inline:
    """An executor that is killed after `tasks` of them."""

    def __init__(self, tasks=-1):
        self.tasks = tasks

    def submit(self, work, task):
        if self.tasks == 0:
            raise KeyboardInterrupt
        self.tasks -= 1
        future = Future()
        try:
            future.set_result(work(task))
        except TpufitError as error:
            future.set_exception(error)
        return future


def assert_same(dataset, expected):
    dataset.verify()
    assert dataset.fingerprint() == expected.fingerprint()
    for name in ("ids", "columns", "classes", "features"):
        assert getattr(dataset, name) == getattr(expected, name)
    assert [entry.name for entry in dataset.skipped] == [entry.name for entry in expected.skipped]
    for row in range(len(expected)):
        np.testing.assert_equal(dataset[row], expected[row])
    assert dataset.splits.keys() == expected.splits.keys()
    for name, split in expected.splits.items():
        assert_same(dataset.splits[name], split)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dask_cluster_gives_the_local_rows_though_a_worker_is_killed(
    photos, tmp_path, monkeypatch, decoded
):
    distributed = pytest.importorskip("distributed")

    class KillsItsWorkerOnce(distributed.WorkerPlugin):
        """In the middle of the third piece, and notes each file that is decoded."""

        def setup(self, worker):
            from tpufit.packing import stretches

            extract = stretches.extract_task

            def noted(spec, store, raws):
                with (tmp_path / "decoded").open("a") as log:
                    log.write("".join(f"{raw.name}\n" for raw in raws))
                if photos / NAMES[8] in raws and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                return extract(spec, store, raws)

            stretches.extract_task = noted

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # Only its health page.
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(KillsItsWorkerOnce())
        (photos / NAMES[1]).write_bytes(b"")
        monkeypatch.chdir(tmp_path)  # Which the workers are not in.
        command = ("pack", "photos", "out", "--scheduler", cluster.scheduler_address)
        assert invoke_json(*command, "--skip-bad")["splits"] == {"validation": 6}
        assert (tmp_path / "killed").exists() and not decoded
        assert len((tmp_path / "decoded").read_text().split()) == len(NAMES) + 4
        with pytest.raises(TpufitError, match=r"(?s)traincat1.png: it is empty.*skip_bad=True"):
            pack("photos", "strict", executor=client)
    assert_same(Dataset("out"), pack(photos, "local", skip_bad=True))
    assert len(list(Path("out").glob("*.arrow"))) == 5 and not list(tmp_path.glob(".out*"))


@pytest.mark.parametrize("kind", ["volumes", "masks", "texts"])
def test_pieces_hold_the_rows_of_a_local_pack(kind, tmp_path, monkeypatch):
    source, options = tmp_path / "in", {}
    if kind == "volumes":  # Each piece has a shape of its own.
        for seed in range(3):
            write_series(source / f"case{seed}", random_voxels((2 + seed, 4, 4), seed=seed))
    elif kind == "masks":
        names = [f"{number}.png" for number in range(6)]
        options = {"masks": write_images(tmp_path / "masks", *names)}
        write_images(source, *names)
    else:
        monkeypatch.setattr(part_writing, "_ROWS_A_TASK", 4)
        rows = "".join(f"a {'good ' * n}film,{n % 2}\n" for n in range(10))
        (source := tmp_path / "in.csv").write_text(f"text,label\n{rows}")
        options = {"tokenizer": write_tokenizer(tmp_path / "tokenizer")}
    with ThreadPoolExecutor(2) as pool:
        dataset = pack(source, tmp_path / "out", executor=pool, **options)
    assert len(list(dataset.path.glob("*.arrow"))) > 1
    assert_same(dataset, pack(source, tmp_path / "local", **options))


@pytest.fixture
def records(tmp_path, monkeypatch):
    """A file that is cut into pieces, one of gzip, and small ones that share a piece."""
    monkeypatch.setattr(piece_writing, "_LEAST_PIECE_BYTES", 2500)

    def content(numbers):
        features = (
            {
                "image": [encode(gradient(4, 4 + n % 3), "PNG").content],
                "id": [b"n%d" % n],
                "label": [b"rare" if n == 37 else b"ab"[n % 2 :][:1]],
                "count": np.array([n << 30 * (n == 50)]),
            }
            for n in numbers
        )
        return b"".join(frame(serialize_example(each)) for each in features)

    (folder := tmp_path / "records").mkdir()
    (folder / "train0.tfrec").write_bytes(content(range(45)))
    (folder / "train1.tfrec").write_bytes(gzip.compress(content(range(45, 55))))
    for n in range(55, 58):
        (folder / f"val{n}.tfrec").write_bytes(content([n]))
    return folder


@pytest.mark.parametrize(
    ("damage", "size"), [("none", 8), ("checksum", None), ("header", 8), ("end", None)]
)
def test_tfrecords_in_pieces_give_the_local_dataset(records, tmp_path, damage, size):
    content = bytearray((records / "train0.tfrec").read_bytes())
    at, _ = list(spans.record_starts(records / "train0.tfrec"))[40]
    if damage == "end":
        del content[at + 20 :]
    elif damage != "none":
        content[at + 30 * (damage == "checksum")] ^= 1
    (records / "train0.tfrec").write_bytes(content)
    if damage != "none":
        with pytest.raises(TpufitError, match=r"(?s)train0.tfrec, record 40: .*skip_bad"):
            pack(records, tmp_path / "out", size=size, executor=Inline())
    dataset = pack(records, tmp_path / "out", size=size, skip_bad=True, executor=Inline())
    assert len(dataset) == {"none": 55, "checksum": 54}.get(damage, 50)
    assert dataset.classes == ("a", "b", "rare") and dataset.columns["extra/count"].dtype == "int64"
    assert len(list(dataset.path.glob("*.arrow"))) > 2
    assert len(list(dataset.path.glob("validation/*.arrow"))) == 1
    assert_same(dataset, local := pack(records, tmp_path / "local", size=size, skip_bad=True))
    assert len({(each.path / "pack-report.json").read_text() for each in (dataset, local)}) == 1


def test_a_killed_pack_of_tfrecords_continues_into_a_bucket(records, tmp_path, capsys):
    whole = pack(records, tmp_path / "whole", executor=(counter := Inline()))
    with emulated_bucket() as bucket:
        with pytest.raises(KeyboardInterrupt):
            pack(records, f"{bucket.url}/out", executor=Inline(tasks=-counter.tasks - 3))
        assert_same(pack(records, f"{bucket.url}/out"), whole)
    shards = len(list(whole.path.rglob("*.arrow")))
    assert f"Continuing after {shards - 2} of {shards} shards" in capsys.readouterr().err


def test_chats_that_workers_tokenise_give_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setattr(chat_packing, "_CHATS_A_TASK", 4)
    model = write_tokenizer(tmp_path / "model")
    template = "{% for m in messages %}{{ m.content or raise_exception('no') }} [SEP] {% endfor %}"
    settings = {"eos_token": "[SEP]", "chat_template": template}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "config.json").write_text('{"model_type": "llama"}')
    lines = chats(11)
    lines[6]["messages"][0]["content"] = ""
    source = write_jsonl(tmp_path / "chats.jsonl", lines)
    options = {"task": "generate", "tokenizer": model, "length": 64, "skip_bad": True}
    dataset = pack(source, tmp_path / "out", executor=(counter := Inline()), **options)
    assert counter.tasks == -1 - 3 and len(dataset.skipped) == 1
    assert contents(dataset.path) == contents(pack(source, tmp_path / "local", **options).path)


def test_a_pack_that_had_to_widen_its_dtype_continues_too(tmp_path, decoded):
    for seed in range(4):
        write_series(tmp_path / f"in/case{seed}", random_voxels((5, 4, 4), seed=seed))
    for file in sorted((tmp_path / "in/case0").iterdir())[1:2]:
        (image := pydicom.dcmread(file)).update({"RescaleSlope": 0.5, "RescaleIntercept": 0.25})
        image.save_as(file)
    with pytest.raises(KeyboardInterrupt):
        pack(tmp_path / "in", tmp_path / "out", executor=Inline(tasks=4 + 3))
    assert len(decoded) == 4 + 3
    dataset = pack(tmp_path / "in", tmp_path / "out", executor=Inline())
    assert len(decoded) == 4 + 4 and dataset.columns["x"].dtype == "float32"
    assert_same(dataset, pack(tmp_path / "in", tmp_path / "local"))


def test_of_several_errors_the_first_tasks_is_raised_though_it_comes_last():
    waiting = iter(futures := [Future(), Future(), Future()])
    futures[1].set_exception(TpufitError("bad-file", "second"))
    futures[2].add_done_callback(lambda _: futures[0].set_exception(TpufitError("bad-file", "1st")))
    executor = SimpleNamespace(submit=lambda *task: next(waiting))
    with pytest.raises(TpufitError, match="1st"):
        list(Workers(executor).run([int] * 3))


def test_a_run_on_shards_without_digests_resumes_on_them_packed_again(tmp_path):
    x, y = table(32)
    np.savez(tmp_path / "in.npz", x=x, y=y)
    _, again = (pack(tmp_path / "in.npz", tmp_path / name) for name in ("first", "again"))
    reseal(tmp_path / "first", lambda manifest: manifest["shards"][0].pop("digest"))
    first = Dataset(tmp_path / "first")
    assert first.fingerprint() != again.fingerprint()

    def train(data, epochs):
        job = tpufit.Job(model=classifier, data=data, validation=data, batch_size=16, epochs=epochs)
        tpufit.fit(job, tmp_path / "run")

    train(first, 1)
    before = shutil.copytree(tmp_path / "run", tmp_path / "before")
    train(again, 2)
    for runs in ([before, tmp_path / "run"], [tmp_path / "run", before]):
        assert len({run.validation for run in tpufit.compare(runs).runs}) == 1
    assert saved_steps(tmp_path / "run")[-1] == 4
    with pytest.raises(TpufitError, match="data content"):
        train(again.subset(range(31, -1, -1)), 3)


@pytest.mark.parametrize("executor", [Inline(), None])
def test_a_killed_pack_keeps_its_sound_shards_with_or_without_a_cluster(
    photos, tmp_path, decoded, executor
):
    whole = pack(photos, tmp_path / "whole", executor=Inline())
    with pytest.raises(KeyboardInterrupt):
        pack(photos, tmp_path / "out", executor=Inline(tasks=4))
    assert not (tmp_path / "out").exists()
    (shard,) = tmp_path.glob(".out.packing/**/part-00001-*")
    shard.write_bytes(shard.read_bytes()[::-1])
    next(tmp_path.glob(".out.packing/**/00002.json")).write_text("[")
    decoded.clear()
    assert pack(photos, tmp_path / "out", executor=executor).fingerprint() == whole.fingerprint()
    assert len(decoded) == len(NAMES) - 8 and not list(tmp_path.glob(".out*"))


def test_other_options_or_no_skipping_do_not_take_over_earlier_shards(photos, tmp_path, capsys):
    (photos / NAMES[0]).write_bytes(b"")
    with pytest.raises(KeyboardInterrupt):
        pack(photos, tmp_path / "out", skip_bad=True, executor=Inline(tasks=2))
    with pytest.raises(TpufitError, match="it is empty"):
        pack(photos, tmp_path / "out", executor=Inline())
    options = {"size": 2, "skip_bad": True}
    assert "have changed" not in capsys.readouterr().err
    smaller = pack(photos, tmp_path / "out", executor=Inline(), **options)
    assert "have changed" in capsys.readouterr().err
    assert_same(smaller, pack(photos, tmp_path / "local", **options))


def test_workers_send_shards_to_a_bucket_and_the_old_dataset_stays_until_the_end(
    photos, tmp_path, decoded
):
    with emulated_bucket() as bucket:
        url = f"{bucket.url}/packed"
        with pytest.raises(KeyboardInterrupt):
            pack(photos, url, size=2, executor=Inline(tasks=2))
        decoded.clear()
        old = pack(photos, url, size=2).fingerprint()
        assert len(decoded) == len(NAMES) - 8
        with pytest.raises(KeyboardInterrupt):
            pack(photos, url, size=3, overwrite=True, executor=Inline(tasks=6))
        Dataset(url).verify()
        assert Dataset(url).fingerprint() == old
        dataset = pack(photos, url, overwrite=True, executor=Inline())
        assert_same(dataset, pack(photos, tmp_path / "local"))
        others = [name for name in bucket.contents() if not name.endswith(".arrow")]
        assert len(bucket.contents()) - len(others) == 5 + 2
        files = ("dataset.json", "pack-report.json", "validation/dataset.json")
        assert others == [f"packed/{name}" for name in files]
        assert b'"sample"' in bucket.contents()["packed/pack-report.json"]


@pytest.mark.parametrize("unseen", ["photos", "photos/val/dog", ".out.packing/pieces"])
def test_a_folder_that_workers_lack_is_not_taken_for_bad_files(photos, tmp_path, unseen):
    def hiding(work, task):
        (tmp_path / unseen).rename(tmp_path / "away")
        future = Inline().submit(work, task)
        (tmp_path / "away").rename(tmp_path / unseen)
        return future

    executor = SimpleNamespace(submit=hiding)
    with pytest.raises(TpufitError, match="A worker does not see") as caught:
        pack(photos, tmp_path / "out", skip_bad=True, executor=executor)
    assert caught.value.code == "not-shared" and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("error", "code", "exit_code"),
    [
        (BrokenExecutor(), "worker-died", 2),
        (CancelledError(), "cluster-unreachable", 75),
        (ModuleNotFoundError("No module named 'tpufit'"), "cluster-failed", 2),
    ],
)
def test_a_failing_cluster_is_explained(photos, tmp_path, error, code, exit_code):
    (failed := Future()).set_exception(error)
    with pytest.raises(TpufitError, match="finished shards are kept") as caught:
        pack(photos, tmp_path / "out", executor=SimpleNamespace(submit=lambda *task: failed))
    assert (caught.value.code, caught.value.exit_code) == (code, exit_code)


def test_what_a_cluster_cannot_do_is_refused(photos, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("tpufit.packing.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        for arguments, code in (
            ([address], "cluster-unreachable"),
            (["http://127.0.0.1:8787"], "bad-argument"),
            ([""], "bad-argument"),
            ([address, "--format", "tfrecord"], "bad-argument"),
        ):
            result = invoke_json(
                "pack", photos, tmp_path / "out", "--scheduler", *arguments, exit_code=2
            )
            assert result["error"]["code"] == code
    for source, executor in ((photos, 4), (np.zeros((4, 2)), Inline())):
        with pytest.raises(TpufitError, match="executor"):
            pack(source, tmp_path / "out", executor=executor)
