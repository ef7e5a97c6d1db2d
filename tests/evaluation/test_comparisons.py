import numpy as np
import pytest
from scipy import stats

from fedrac.evaluation.comparisons import clients_differ, paired


def test_a_clients_interval_is_the_paired_t_tests():
    policy, reference = np.random.default_rng(0).normal(size=(2, 1, 7))
    whole, [own] = paired(policy, reference, same_episodes=False)
    expected = stats.ttest_rel(policy[0], reference[0]).confidence_interval()
    for mean, margin in (whole, own):
        assert (mean - margin, mean + margin) == pytest.approx(expected)


def test_with_one_episode_each_the_clients_are_the_pairs():
    policy, reference = np.random.default_rng(0).normal(size=(2, 9, 1))
    (mean, margin), each = paired(policy, reference, same_episodes=False)
    expected = stats.ttest_rel(policy[:, 0], reference[:, 0]).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(expected)
    assert {own.verdict for own in each} == {"cannot tell"}


@pytest.mark.parametrize("same_episodes", [False, True])
def test_luck_gives_a_verdict_one_time_in_twenty(same_episodes):
    rng, verdicts, differences = np.random.default_rng(1), [], []
    for _ in range(1000):
        luck = rng.normal(size=(2, 12, 3)) + same_episodes * 5 * rng.normal(size=(2, 1, 3))
        verdicts.append(paired(*luck, same_episodes)[0].verdict != "cannot tell")
        differences.append(clients_differ(luck[0], same_episodes))
    assert 0.025 < np.mean(verdicts) < 0.075
    assert 0.025 < np.mean(differences) < 0.075


@pytest.mark.parametrize(
    ("shape", "gap", "verdict"),
    [
        ((5, 1), 9, "cannot tell"),
        ((1, 3), 9, "cannot tell"),
        ((2, 3), 9, "wins"),
        ((1, 6), -9, "loses"),
        ((2, 3), 0, "ties"),
    ],
)
def test_a_difference_that_never_varies_needs_enough_episodes(shape, gap, verdict):
    reference = np.random.default_rng(0).normal(size=shape)
    whole, each = paired(reference + gap, reference, same_episodes=False)
    assert {whole.verdict, *(own.verdict for own in each)} == {verdict}


def test_clients_differ_if_they_do():
    returns = np.random.default_rng(0).normal(size=(4, 3))
    assert clients_differ(returns + np.array([[0], [0], [0], [9]]), same_episodes=False)
    assert clients_differ(np.tile(returns[0], (4, 1)), same_episodes=True) is False
    assert clients_differ(returns[:, :1], same_episodes=False) is None
