import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from tpufit.recipes.metrics import MacroF1, RocAuc, window_exact_match, window_f1


def in_two_batches(metric, labels, scores):
    for half in (slice(100), slice(100, None)):
        metric.update_state(labels[half], scores[half].astype("float32"))
    return float(metric.result())


def test_macro_f1_leaves_out_a_class_that_never_occurs():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 200, p=[0.8, 0.15, 0.05])
    scores = np.pad(rng.random((200, 3)) + 0.4 * np.eye(3)[labels], ((0, 0), (0, 1)))
    expected = pytest.approx(f1_score(labels, scores.argmax(1), average="macro"))
    for form in (labels, labels[:, None], np.eye(4)[labels]):
        assert in_two_batches(MacroF1(4), form, scores) == expected


def test_tags():
    rng = np.random.default_rng(1)
    tags = (rng.random((200, 3)) < [0.5, 0.1, 0]).astype("float32")
    scores = 0.3 * tags + 0.7 * rng.random((200, 3))
    f1 = f1_score(tags, scores > 0.5, average="macro")
    assert in_two_batches(MacroF1(3, exclusive=False), tags, scores) == pytest.approx(f1)
    auc = roc_auc_score(tags[:, :2], scores[:, :2])
    assert in_two_batches(RocAuc(3), tags, scores) == pytest.approx(auc, abs=2e-3)


def test_auc_orders_scores_that_are_all_near_zero():
    rng = np.random.default_rng(2)
    labels = rng.integers(2, size=200)
    rare = np.exp(rng.normal(size=200) + labels - 10)
    auc = in_two_batches(RocAuc(2), labels, np.stack([1 - rare, rare], axis=1))
    assert auc == pytest.approx(roc_auc_score(labels, rare), abs=3e-3)


def test_window_scores():
    logits = np.zeros((4, 2, 12), "float32")
    for row, (start, end) in enumerate([(3, 5), (3, 6), (0, 0), (0, 0)]):
        logits[row, 0, start] = logits[row, 1, end] = 5
    labelled = np.int32([(3, 5), (5, 10), (0, 0), (1, 2)])
    np.testing.assert_allclose(window_f1(labelled, logits), [1, 0.4, 1, 0])
    np.testing.assert_array_equal(window_exact_match(labelled, logits), [1, 0, 1, 0])
