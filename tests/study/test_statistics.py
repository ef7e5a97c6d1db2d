import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedrac.study.statistics import mean_interval, paired_difference, verdict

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
