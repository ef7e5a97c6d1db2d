import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedrac.study.statistics import (
    Interval,
    judge,
    mean_interval,
    paired_difference,
    seeds_for_power,
    verdict,
)

NAN = math.nan
PAIRS = st.lists(st.tuples(*[st.integers(-1000, 1000)] * 2), min_size=1, max_size=12)


def test_the_interval_of_five_seeds_uses_the_tabulated_t():
    half = 2.776445 * math.sqrt(2.5 / 5)
    assert mean_interval([1, 2, 3, 4, 5]) == pytest.approx((3, 3 - half, 3 + half, 5))


def test_a_paired_difference_is_the_paired_t_test_at_bonferronis_level():
    arm, baseline = [10.2, 31.0, 19.9, 44.1, 52.5], [9.0, 30.1, 18.0, 43.0, 50.9]
    expected = stats.ttest_rel(arm, baseline).confidence_interval(1 - 0.05 / 3)
    difference = paired_difference(arm, baseline, comparisons=3)
    assert (difference.low, difference.high) == pytest.approx(expected)
    assert verdict(difference) == "better"  # which the seeds' spread would hide, unpaired


def test_only_seeds_that_both_arms_have_are_paired():
    assert paired_difference([5, NAN, 9, 4], [1, 2, NAN, 2]) == paired_difference([5, 4], [1, 2])


@pytest.mark.parametrize(("arm", "baseline"), [([100], [1]), ([1, NAN], [NAN, 2]), ([], [])])
def test_fewer_than_two_pairs_give_no_interval(arm, baseline):
    difference = paired_difference(arm, baseline)
    assert not difference.bounded
    assert verdict(difference) == "not distinguishable"


def test_identical_arms_differ_by_exactly_nothing():
    difference = paired_difference([3, 1, 4], [3, 1, 4])
    assert difference == (0, 0, 0, 3)
    assert verdict(difference) == "not distinguishable"


@pytest.mark.parametrize(("seeds", "expected"), [(5, "not distinguishable"), (6, "better")])
def test_one_difference_on_every_seed_is_judged_by_the_sign_test(seeds, expected):
    baseline = np.arange(seeds) / 7  # so that the differences vary by rounding alone
    assert verdict(paired_difference(baseline + 0.1, baseline)) == expected


@pytest.mark.parametrize(("comparisons", "pages"), [(1, 4000), (9, 1500)])
def test_equal_arms_get_a_false_verdict_on_about_one_page_in_twenty(comparisons, pages):
    rng = np.random.default_rng(0)
    luck_of_the_seed = rng.normal(0, 10, (pages, 1, 1, 5))
    scores = luck_of_the_seed + rng.normal(0, 1, (pages, comparisons, 2, 5))
    wrong = [
        any(verdict(paired_difference(a, b, comparisons)) != "not distinguishable" for a, b in page)
        for page in scores
    ]
    assert np.mean(wrong) == pytest.approx(0.05, abs=0.015)


@given(PAIRS)
def test_swapping_the_arms_mirrors_the_interval(pairs):
    arm, baseline = zip(*pairs, strict=True)
    one, other = paired_difference(arm, baseline), paired_difference(baseline, arm)
    assert (one.mean, one.low, one.high) == (-other.mean, -other.high, -other.low)


@given(PAIRS, st.integers(2, 600))
def test_more_comparisons_never_narrow_an_interval(pairs, comparisons):
    arm, baseline = zip(*pairs, strict=True)
    plain, wide = (paired_difference(arm, baseline, n) for n in (1, comparisons))
    assert wide.low <= plain.low <= plain.mean <= plain.high <= wide.high


@pytest.mark.parametrize(
    ("low", "high", "margin", "conclusion"),
    [
        (-1, 1.9, 2, "equivalent"),
        (-1, 2.1, 2, "inconclusive"),
        (-2.1, 1, 2, "inconclusive"),
        (-0.01, 0.01, None, "inconclusive"),
        (0.1, 1, 2, "better"),
        (-5, -1, 2, "worse"),
        (-math.inf, math.inf, 2, "inconclusive"),
    ],
)
def test_a_conclusion_is_read_off_the_interval(low, high, margin, conclusion):
    assert judge(Interval((low + high) / 2, low, high, 9), 1, margin).conclusion == conclusion


def test_fewer_failures_are_better():
    assert judge(Interval(-0.2, -0.3, -0.1, 9), lower_is_better=True).verdict == "better"


def test_equivalence_is_two_one_sided_tests_at_half_the_corrected_level():
    found = []
    for gaps in np.random.default_rng(1).normal(0, 1, (200, 12)):
        above = stats.ttest_1samp(gaps, -1, alternative="greater").pvalue
        below = stats.ttest_1samp(gaps, 1, alternative="less").pvalue
        expected = max(above, below) < 0.025 / 4 and stats.ttest_1samp(gaps, 0).pvalue > 0.05 / 4
        found.append(judge(paired_difference(gaps, 0, 4), 4, 1.0).conclusion == "equivalent")
        assert found[-1] == expected
    assert 0 < sum(found) < 200


@pytest.mark.parametrize(("seeds", "expected"), [(5, "inconclusive"), (6, "equivalent")])
def test_a_few_ties_do_not_prove_equivalence(seeds, expected):
    assert judge(paired_difference(np.ones(seeds), 1), 1, 0.5).conclusion == expected


@pytest.mark.parametrize(("effect", "pairs"), [(0.2, 199), (0.5, 34), (0.8, 15), (-1.0, 10)])
def test_the_seeds_needed_are_those_of_the_paired_t_tests_power(effect, pairs):
    def power(n):
        return stats.nct.sf(stats.t.isf(0.025, n - 1), n - 1, abs(effect) * n**0.5)

    assert power(pairs - 1) < 0.8 <= power(pairs)
    assert seeds_for_power(3 * effect, 3, 0.05, None) == pairs


def test_no_number_of_seeds_settles_equal_arms_without_a_margin():
    tie = paired_difference([1, -1, 2, -2], 0)
    assert judge(tie).seeds_needed is None
    assert judge(tie, margin=1).seeds_needed == seeds_for_power(0, (10 / 3) ** 0.5, 0.05, 1) > 4


def conclusions(truth, seeds, comparisons, margin, studies):
    gaps = np.random.default_rng(2).normal(truth, 1, (studies, seeds))
    intervals = (paired_difference(row, 0, comparisons) for row in gaps)
    return np.array([judge(each, comparisons, margin).conclusion for each in intervals])


@pytest.mark.parametrize(
    ("truth", "margin", "expected"), [(0.6, None, "better"), (0.1, 0.6, "equivalent")]
)
def test_the_seeds_needed_reach_a_conclusion_four_times_in_five(truth, margin, expected):
    seeds = seeds_for_power(truth, 1, 0.05 / 4, margin)
    reached = conclusions(truth, seeds, 4, margin, 1000) == expected
    assert reached.mean() == pytest.approx(0.8, abs=0.04)


def test_a_gap_as_large_as_the_margin_is_seldom_called_equivalent():
    found = conclusions(0.7, 15, 1, 0.7, 2000)
    assert 0.01 < np.mean(found == "equivalent") < 0.035  # at most 0.025, but for sampling
