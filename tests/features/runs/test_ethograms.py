from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from tbrnet.features.runs.ethograms import Agreement, Ethogram, Interval, time_budget


def ethogram(*bouts, end=10):
    return Ethogram("a", 0, end, [Interval(*bout, 1.0) for bout in bouts])


def test_scores_worked_by_hand():
    truth = ethogram((0, 4, "walk"), (6, 8, "sit"))
    guess = ethogram((0, 1, "walk"), (2, 4, "walk"), (4, 7.6, "background"), (7.6, 9, "sit"))
    agreement = Agreement.of([(truth, guess)])
    assert agreement.time_right == pytest.approx(10 * (1 + 2 + 2 + 0.4 + 1))
    assert agreement.macro_f1 == pytest.approx(50 * (6 / 7 + 0.8 / 3.4))
    # walk is found once, at a half; sit overlaps by 0.4 of 3.
    assert [agreement.bout_f1(n) for n in (10, 25, 50)] == [80, 40, 40]
    assert Agreement.of_silence([truth]).time_right == 40
    assert time_budget(guess, ["walk", "sit", "background"])[0] == ("walk", 3, 30, 2, 1.5)


def test_time_is_right_only_where_every_overlapping_behaviour_is():
    truth = ethogram((0, 6, "walk"), (4, 10, "talk"))
    assert Agreement.of([(truth, ethogram((0, 10, "walk")))]).time_right == 40


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=40))
def test_scores_by_time_are_scikit_learns_on_a_grid(pairs):
    truth, guess = np.array([*pairs, (1, 1)]).T

    def drawn(labels):
        edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1))
        bouts = [(a, b, str(labels[a])) for a, b in pairwise(edges) if labels[a]]
        return ethogram(*bouts, end=len(labels))

    agreement = Agreement.of([(drawn(truth), drawn(guess))])
    assert agreement.time_right == pytest.approx(100 * np.mean(truth == guess))
    expected = f1_score(truth, guess, labels=sorted(set(truth) - {0}), average="macro")
    assert agreement.macro_f1 == pytest.approx(100 * expected)
