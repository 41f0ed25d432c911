"""Python sources as data, with no model involved."""

import itertools
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpufit
from tpufit import PythonData, TpufitError
from tpufit.data import store
from tpufit.data.columns import describe_columns
from tpufit.data.job_data import batch_size_of, open_job_data
from tpufit.data.opening import open_inputs, open_source
from tpufit.data.python_data import readers, sampling, storing
from tpufit.data.python_data.regrouping import regroup
from tpufit.data.source import BatchLayout, Position

X = np.arange(150, dtype="float32").reshape(50, 3)
Y = np.arange(50, dtype="int32")


def examples():
    yield from zip(X, Y, strict=True)


def batches():
    for start in range(0, 50, 16):
        yield X[start : start + 16], Y[start : start + 16]


def endless():
    while True:
        yield from batches()


def sentences():
    for length in range(5, 125, 10):
        yield np.full(length, length, "int32"), length


class Rows:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return X[index], Y[index]


class Iterable:
    def __iter__(self):
        return examples()


class Rewinding:
    def __iter__(self):
        self.rows = examples()
        return self

    def __next__(self):
        return next(self.rows)


class Batches:
    """A PyDataset in all but its base class."""

    def __init__(self):
        self.order, self.rng, self.events = np.arange(50), np.random.default_rng(0), []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[16 * index : 16 * index + 16]
        return X[rows], Y[rows]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")
        self.rng.shuffle(self.order)


def job(data, **options):
    return tpufit.Job(model=lambda: None, data=data, **options)


def everything(source, size=8):
    parts = list(source.in_order(BatchLayout.whole(size)))
    assert all(len(array) == size for batch in parts for array in batch.arrays.values())
    return {n: np.concatenate([b.arrays[n][: b.rows] for b in parts]) for n in source.columns}


def labels(stream, steps):
    return [batch.arrays["y"].tolist() for batch in itertools.islice(stream, steps)]


def refusal(function, *arguments):
    with pytest.raises(TpufitError) as caught:
        function(*arguments)
    return caught.value


def same_iterator():
    iterator = examples()
    return lambda: iterator


KINDS = {
    "function of examples": lambda: examples,
    "function of batches": lambda: batches,
    "lambda": lambda: lambda: batches(),
    "generator object": batches,
    "lambda around one object": same_iterator,
    "zip": lambda: zip(X, Y, strict=True),
    "indexable": Rows,
    "iterable": Iterable,
    "rewinding iterator": Rewinding,
    "list of examples": lambda: list(examples()),
    "list of batches": lambda: PythonData(list(batches()), batched=True),
    "dicts": lambda: [{"x": x, "y": y, "id": "a"} for x, y in examples()],
    "named dicts": lambda: [{"image": x, "label": y, "path": "a.jpg"} for x, y in examples()],
    "threads": lambda: PythonData(Rows(), workers=3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_every_example_once_in_each_pass(kind):
    source = open_source(KINDS[kind]())
    assert describe_columns(source.columns) == "x: float32[3], y: int32[]"
    for _ in range(2):
        rows = everything(source)
        np.testing.assert_array_equal(rows["x"], X)
        np.testing.assert_array_equal(rows["y"], Y)


@pytest.mark.parametrize("make", [*KINDS.values(), Batches, lambda: endless, endless])
@pytest.mark.parametrize("size", [16, 10])
def test_a_stream_is_the_same_from_any_step(make, size):
    layout = BatchLayout.whole(size)
    whole = labels(open_source(make()).shuffled(layout, 3), 14)
    assert set(itertools.chain(*whole[:5])) == set(Y)
    for step in (1, 4, 5, 11):
        assert labels(open_source(make()).shuffled(layout, 3, step), 3) == whole[step : step + 3]


@pytest.mark.parametrize("make", [lambda: examples, lambda: batches, Batches])
def test_passes_end_on_their_last_batch_and_resume_within_one(make):
    layout = BatchLayout.whole(10)
    run = list(itertools.islice(open_source(make()).by_pass(layout, 0, Position()), 15))
    assert [step for step, batch in enumerate(run) if batch.ends_pass] == [4, 9, 14]
    resumed = open_source(make()).by_pass(layout, 0, Position(7, 1, 2))
    assert labels(resumed, 8) == labels(iter(run[7:]), 8)


def test_a_short_last_batch_is_filled_with_its_own_rows():
    last = list(itertools.islice(open_source(batches).shuffled(BatchLayout.whole(16), 0), 4))[-1]
    assert (last.rows, last.arrays["y"].tolist()) == (16, [48, 49] * 8)


def test_hosts_take_their_own_rows_of_one_batch():
    halves = [BatchLayout(6, np.arange(4)), BatchLayout(6, np.arange(4, 8))]
    rows = [labels(open_source(examples).shuffled(layout, 0, 1), 1)[0] for layout in halves]
    assert rows == [[6, 7, 8, 9], [10, 11, 6, 7]]


@given(st.lists(st.integers(0, 9)), st.integers(1, 7), st.integers(0, 20), st.booleans())
def test_regrouping_keeps_every_row_in_order(sizes, size, skip, look_ahead):
    chunks = [{"x": x} for x in np.split(np.arange(sum(sizes)), np.cumsum(sizes, dtype=int))]
    groups = list(regroup(chunks, size, skip=skip, look_ahead=look_ahead))
    rows = [np.concatenate([chunk["x"] for chunk in group]).tolist() for group, _ in groups]
    assert list(itertools.chain(*rows)) == list(range(skip, sum(sizes)))
    assert all(len(group) == size for group in rows[:-1])
    assert not any(is_last for _, is_last in groups[:-1])
    assert not (groups and look_ahead) or groups[-1][1]


def test_epoch_hooks_come_in_pairs_and_only_for_whole_passes():
    dataset = Batches()
    stream = open_source(dataset).by_pass(BatchLayout.whole(16), 0, Position())
    epochs = [labels(stream, 4) for _ in range(3)]
    assert dataset.events == ["begin", "end"] * 3
    assert all(set(itertools.chain(*epoch)) == set(Y) for epoch in epochs)
    assert sorted(epochs[0]) != sorted(epochs[1])


def test_batches_keep_their_size_unless_the_job_chooses_one(capsys):
    assert batch_size_of(job(batches), open_source(batches)) == 16
    assert batch_size_of(job(examples), open_source(examples)) == 128
    chosen = job(batches, batch_size=128)
    assert batch_size_of(chosen, open_job_data(chosen)[0]) == 128
    assert "Regrouping batches of 16 to the job's batch_size of 128" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shapes", "batch_size"),
    [
        ([(8, 6), (8,)], 8),
        ([(8, 6), (8, 3)], 8),
        ([(8, 8, 8, 3), (8, 8, 8, 1)], 8),
        ([(8, 8, 3), (8, 8)], None),
        ([(8, 8, 3), (5,)], None),
        ([(8,), (8,)], None),
        ([(8, 6), ()], None),
    ],
)
def test_batches_are_told_from_examples_by_shape(shapes, batch_size):
    assert open_source(iter([tuple(map(np.zeros, shapes))] * 3)).batch_size == batch_size


def test_the_training_data_settles_what_lone_inputs_are():
    like = open_source((np.zeros((4, 5, 3)), np.zeros(4)))
    assert open_inputs(iter(np.zeros((4, 5, 3))), like).batch_size is None
    assert open_inputs(iter(np.zeros((2, 4, 5, 3))), like).batch_size == 4
    assert open_inputs(list(np.zeros((4, 5, 3))), like).examples == 4
    assert list(open_inputs([X, X]).columns) == ["x/#0", "x/#1"]


def test_several_inputs_keep_their_names():
    item = {"input_ids": [1, 2], "attention_mask": [1, 1], "labels": 0, "text": "hi"}
    assert list(open_source([item] * 4).columns) == ["x/attention_mask", "x/input_ids", "y"]


def test_a_buffer_that_the_source_reuses_is_copied():
    def reusing():
        buffer = np.zeros(3, "float32")
        for x, y in examples():
            buffer[:] = x
            yield buffer, y

    np.testing.assert_array_equal(everything(open_source(reusing))["x"], X)


def test_user_code_runs_on_one_thread_at_a_time_across_splits():
    class Seeking(Rows):
        position = 0

        def __getitem__(self, index):
            Seeking.position = index
            time.sleep(0.001)
            return super().__getitem__(Seeking.position)

    data, validation = open_job_data(job(Seeking(), validation=Seeking()))
    other = threading.Thread(target=everything, args=(validation,))
    other.start()
    assert everything(data)["y"].tolist() == Y.tolist()
    other.join()


def test_workers_read_at_the_same_time():
    barrier = threading.Barrier(2, timeout=60)

    class Meeting(Batches):
        def __getitem__(self, index):
            barrier.wait()
            return super().__getitem__(index)

    assert len(everything(open_source(PythonData(Meeting(), workers=2)))["y"]) == 50


def test_lengths_are_padded_to_a_few_buckets():
    source = open_source(sentences)
    assert describe_columns(source.columns) == "x: int32[None], y: int64[]"
    parts = list(source.in_order(BatchLayout.whole(1)))
    assert [batch.arrays["x"].shape[1] for batch in parts] == [32] * 3 + [64] * 3 + [128] * 6
    for batch in parts:
        row, length = batch.arrays["x"][0], batch.arrays["y"][0]
        assert row.tolist() == [length] * length + [0] * (len(row) - length)


def test_a_list_of_sequences_beside_labels_is_padded():
    rows = everything(open_source(([[1, 2], [3], []], np.arange(3))))
    assert rows["x"][:, :3].tolist() == [[1, 2, 0], [3, 0, 0], [0, 0, 0]]
    assert everything(open_inputs([[1, 2], [3]]))["x"].shape == (2, 32)


def test_chosen_buckets_apply_to_validation_and_never_truncate():
    data, validation = open_job_data(
        job(PythonData(sentences, buckets=[120, 40]), validation=list(sentences()))
    )
    for source in (data, validation):
        assert {b.arrays["x"].shape[1] for b in source.in_order(BatchLayout.whole(2))} == {40, 120}
    error = refusal(open_source, PythonData(sentences, buckets=[100]))
    assert "item 10 of sentences() is 105 long" in error.message


def test_a_ragged_indexable_is_shuffled_and_resumes_exactly():
    source, layout = open_source(list(sentences())), BatchLayout.whole(4)
    whole = labels(source.shuffled(layout, 0), 6)
    assert source.resume_caveat is None
    assert whole[:3] != whole[3:]
    assert labels(source.shuffled(layout, 0, 4), 2) == whole[4:]


def test_augmentation_is_keyed_by_position():
    def jitter(example, rng):
        return {"y": example["y"] + 100 * rng.integers(1, 1000)}

    source, layout = open_source(batches), BatchLayout.whole(16)
    whole = labels(source.shuffled(layout, 0, 0, jitter), 8)
    assert [y % 100 for y in whole[0]] == list(range(16))
    assert whole[0] != whole[4]
    assert labels(source.shuffled(layout, 0, 5, jitter), 3) == whole[5:]


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: np.random.default_rng().random()]
)
def test_a_random_source_says_so_and_keeps_its_fingerprint(draw):
    class Noisy(Rows):
        def __getitem__(self, index):
            return X[index] + draw(), Y[index]

    assert open_source(Noisy()).resume_caveat.startswith("Resume cannot be exact")
    assert open_source(Noisy()).fingerprint() == open_source(Noisy()).fingerprint()
    assert open_source(Rows()).resume_caveat is None


def test_a_list_is_recognised_by_its_content():
    changed = [(x + 1, y) for x, y in examples()]
    assert open_source(list(examples())).fingerprint() != open_source(changed).fingerprint()


def test_opening_a_slow_source_reads_little_and_names_its_speed(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(sampling, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def slow():
        for example in examples():
            now[0] += 0.25
            yield example

    data, _ = open_job_data(job(slow))
    assert data.first(5)["y"].tolist() == [0, 1, 2, 3, 4]
    assert now[0] == 2.25
    assert "4.0 examples/s" in capsys.readouterr().err


@pytest.mark.parametrize("make", [lambda: endless, endless, lambda: itertools.cycle(batches())])
def test_an_endless_source_needs_steps_and_cannot_validate(make):
    assert "steps_per_epoch" in refusal(open_job_data, job(make())).fix
    assert refusal(open_job_data, job(batches, validation=make())).code == "endless-data"
    assert open_job_data(job(make(), steps_per_epoch=3))[0].endless


def test_a_loop_with_a_way_out_is_not_endless():
    def reading():
        rows = examples()
        while True:
            try:
                yield next(rows)
            except StopIteration:
                return

    assert not open_source(reading).endless


def test_an_iterator_opened_twice_loses_nothing():
    iterator = examples()
    open_source(iterator)
    assert everything(open_source(iterator))["y"].tolist() == Y.tolist()


def test_an_iterator_too_large_to_replay_asks_for_its_function(monkeypatch):
    monkeypatch.setattr(readers, "MOST_KEPT_BYTES", 40_000)
    source = open_source((X[0], y) for y in range(200))
    assert len(everything(source)["y"]) == 200
    assert "Pass the function" in refusal(everything, source).fix


def failing():
    for number in range(80):
        if number == 70:
            raise OSError("no such scan")
        yield X[0], 0


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (failing, "item 70 of failing() raised OSError: no such scan"),
        ([(X[0], 0)] * 70 + [(X[0, :2], 0)], "x in item 70 of the list has the shape [2]"),
        ([(X, 0)] * 4 + [(X[:, :2], 0)], "x in item 4 of the list has the shape [50, 2]"),
        ([(X[0], 0)] * 70 + [(X[0], 0.5)], "holds 0.5"),
        ([(X[0], 0)] * 4 + [(X[0],)], "There is ['x'] in item 4"),
        ([(X[0], "cat")], "y of item 0 of the list is 'cat'"),
        ([(1, 2, 3, 4)], "has 4 parts"),
        ([None], "has no input"),
        ([], "Nothing came out"),
        (lambda: (X, Y), "returned a tuple"),
        (lambda folder: iter(folder), "missing 1 required positional argument"),
        (PythonData(examples, batched=True), "equally many rows"),
        (3, "of the type int"),
        (Rows, "of the type type"),
    ],
)
def test_bad_sources_are_named(data, words):
    assert words in refusal(lambda: everything(open_source(data))).message


def test_a_function_over_a_spent_iterator_fails_instead_of_spinning():
    rows = examples()

    def leaking():
        yield from iter(lambda: next(rows, None), None)

    stream = open_source(leaking).shuffled(BatchLayout.whole(4), 0)
    assert "started again" in refusal(next, stream).message


@pytest.mark.parametrize(
    "options", [{"buckets": []}, {"buckets": [0]}, {"workers": 0}, {"batched": "yes"}]
)
def test_bad_options_are_refused(options):
    assert refusal(lambda: PythonData(examples, **options)).code == "bad-argument"


@pytest.mark.parametrize("kind", ["function of batches", "generator object", "indexable"])
def test_pack_takes_python_sources(kind, tmp_path):
    dataset = tpufit.pack(KINDS[kind](), tmp_path / "packed")
    np.testing.assert_array_equal(everything(dataset)["x"], X)


def test_pack_pads_to_the_longest(tmp_path):
    dataset = tpufit.pack(sentences, tmp_path / "packed")
    assert dataset[0]["x"].tolist() == [5] * 5 + [0] * 110


def test_the_cache_is_made_once_and_notices_other_data(tmp_path):
    reads = []

    def counted(offset=0):
        for y in range(400):
            reads.append(y)
            yield X[:4] + offset, np.full(4, y)

    data, validation = open_job_data(job(counted, validation=examples, cache=tmp_path))
    assert (len(data), len(validation), data.batch_size, data.resume_caveat) == (1600, 50, 4, None)
    reads.clear()
    again, _ = open_job_data(job(counted, cache=tmp_path))
    assert again.fingerprint() == data.fingerprint()
    assert max(reads) < 64
    error = refusal(open_job_data, job(lambda: counted(1), cache=tmp_path))
    assert (error.code, len(tpufit.Dataset(tmp_path / "data"))) == ("stale-cache", 1600)


def test_caching_an_indexable_continues_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(store, "_SHARE_OF_TIME_FOR_SAVES", 1e9)
    monkeypatch.setattr(storing, "_CHUNK_BYTES", 20 * 20)
    reads, broken = [], {190}

    class Scans:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            reads.append(index)
            if index in broken:
                raise OSError("unreadable")
            return X[0], index

    assert "item 190" in refusal(open_job_data, job(Scans(), cache=tmp_path)).message
    broken.clear()
    reads.clear()
    data, _ = open_job_data(job(Scans(), cache=tmp_path))
    assert 100 not in reads
    assert everything(data)["y"].tolist() == list(range(200))


def test_version_1_of_the_cache_note(tmp_path):
    tpufit.pack(Rows(), tmp_path / "data")
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "cache-v1.json", tmp_path / "data.json")
    assert isinstance(open_job_data(job(Rows(), cache=tmp_path))[0], tpufit.Dataset)


def test_the_cache_of_a_random_source_warns_and_is_used_again(tmp_path, capsys):
    def shuffling():
        for index in np.random.permutation(50):
            yield X[index], Y[index]

    first, _ = open_job_data(job(shuffling, cache=tmp_path))
    assert "augmentation is frozen" in capsys.readouterr().err
    assert open_job_data(job(shuffling, cache=tmp_path))[0].fingerprint() == first.fingerprint()
