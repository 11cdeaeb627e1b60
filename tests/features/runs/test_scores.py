import numpy as np
import pytest
from sklearn import metrics

from tbrnet.features.runs.scores import Outcomes, score
from tbrnet.features.runtime.schedule import History, paper_factor, plateau_factor


def test_scores_equal_scikit_learns():
    random = np.random.default_rng(0)
    scores, labels = random.random((200, 9), np.float32), random.integers(0, 8, 200)
    ours, guesses = score(scores, labels.tolist()), scores.argmax(axis=1)
    assert ours.top1 == pytest.approx(100 * metrics.accuracy_score(labels, guesses))
    assert ours.top5 == pytest.approx(
        100 * metrics.top_k_accuracy_score(labels, scores, k=5, labels=range(9))
    )
    recall = metrics.recall_score(labels, guesses, labels=range(8), average="macro")
    assert ours.mean_class == pytest.approx(100 * recall)


def test_intervals_resample_groups_not_videos():
    correct = np.repeat(np.arange(100) % 2, 4).astype(float)
    for size in (1, 4):
        own = Outcomes([], [str(i // size) for i in range(400)], np.ones(400), correct)
        low, high = own.interval()
        assert high - low == pytest.approx(2 * 1.96 * 50 / (400 / size) ** 0.5, rel=0.1)
        assert own.interval(own) == (0, 0)


def test_the_papers_schedules():
    assert [paper_factor(step, 3000) for step in (0, 1999, 2000, 2100)] == [1, 1, 0.95, 0.95**2]
    ucf101 = [paper_factor(epochs * 3000 - 1, 300_000) for epochs in (5, 100)]
    assert ucf101 == pytest.approx([0.82, 0.01], rel=0.01)
    factors = [plateau_factor(History({"val_loss": [1.0] * n})) for n in (3, 4, 7, 20)]
    assert factors == pytest.approx([1, 0.1, 0.01, 0.01])
