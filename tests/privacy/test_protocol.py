"""The masks, the encoding and a site's refusals, by themselves."""

import secrets
import stat
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from masked_fleet import SPACES, report_of

from fedrac.config import Config
from fedrac.core.moments import Moments, Statistics
from fedrac.federation.outcomes import Failure
from fedrac.federation.tasks import Diagnose, Sum, Train
from fedrac.privacy import encoding as fixed_point
from fedrac.privacy.encoding import SumEncoding
from fedrac.privacy.masking import Masking
from fedrac.privacy.masks import Participant, Refused, added

SIZE = 64
SCALE = Statistics(Moments(99, np.zeros(2), np.ones(2)), Moments(99, np.zeros(()), np.ones(())))
TASK = Train(1, 0, SPACES, {"actor": np.zeros(3, np.float32)}, SCALE, step="advertise")


def as_int(number):
    return int.from_bytes(number, "little")


@pytest.mark.parametrize("count", [3, 5])
def test_the_masks_cancel_only_in_the_whole_group(count):
    sites = [Participant(3 * site, secrets.token_bytes(SIZE)) for site in range(count)]
    keys = {each.site: each.public_key for each in sites}
    masked, bare = [each.masked(keys) for each in sites], [each.number for each in sites]
    assert added(masked, SIZE) == added(bare, SIZE)
    for part in range(1, count):
        assert added(masked[:part], SIZE) != added(bare[:part], SIZE)


def test_a_site_refuses_a_small_sum_and_unsound_keys():
    first, second, _ = sites = [Participant(site, bytes(SIZE)) for site in range(3)]
    keys = {each.site: each.public_key for each in sites}
    with pytest.raises(Refused, match="under 3"):
        first.masked({0: keys[0], 1: keys[1]})
    for unsound in {0: b"x" * 32}, {2: second.public_key}, {2: bytes(32)}:
        with pytest.raises(Refused, match="not sound"):
            first.masked(keys | unsound)


class Sites:
    """Real sites' masking, each with a folder, so that it can be restarted."""

    def __init__(self, folder):
        self.folder, self.masking = folder, {}

    def restart(self):
        self.masking.clear()

    def site(self, client):
        (folder := self.folder / str(client)).mkdir(exist_ok=True)
        return self.masking.setdefault(client, Masking(Config(site={"folder": str(folder)})))

    def sum(self, values, number=1, generation=0):
        """Return the outcomes of asking for one sum. `values` has each site's own number."""
        adverts = {}
        for client, value in values.items():
            task = replace(TASK, client=client, round=number)
            report = report_of(task, value)
            adverts |= self.site(client)(task, lambda _, report=report: report).payloads
        task = Sum(number, 0, adverts, generation)
        return [self.site(client)(replace(task, client=client), None) for client in values]


def mean_return(outcomes):
    encoding = SumEncoding(Config(), TASK)
    total = added((each.payloads[each.client] for each in outcomes), encoding.size)
    total = encoding.without_noise(total, len(outcomes))
    return encoding.report(total, len(outcomes)).metrics["return"]


def test_a_restarted_site_refuses_another_group_before_its_number_leaves(tmp_path):
    sites = Sites(tmp_path)
    assert mean_return(sites.sum({0: 1, 1: 2, 2: 3, 3: 6})) == 3
    sites.restart()
    for number in 1, 2:
        for outcome in sites.sum({0: 1, 1: 2, 2: 3}, number):
            assert isinstance(outcome, Failure)
            assert "its group is sites [0, 1, 2, 3]" in outcome.cause
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*/*")} == {0o600}


def test_a_site_changes_groups_once_for_each_allowance_and_says_so(tmp_path):
    sites = Sites(tmp_path)
    sites.sum({0: 1, 1: 2, 2: 3, 3: 6})
    outcomes = sites.sum({0: 1, 1: 2, 2: 3}, 2, generation=1)
    assert mean_return(outcomes) == 2
    assert "now sites [0, 1, 2]" in outcomes[0].warnings[0]
    sites.restart()
    assert isinstance(sites.sum({0: 1, 1: 2, 4: 3}, 3, generation=1)[0], Failure)


def test_a_sum_that_is_asked_for_again_is_the_same_sum(tmp_path):
    sites = Sites(tmp_path)
    assert mean_return(sites.sum({0: 1, 1: 2, 2: 3})) == 2
    sites.restart()
    assert mean_return(sites.sum({0: 1, 1: 2, 2: 300})) == 2


def test_an_older_update_is_not_summed_again_beside_one_that_has_changed(tmp_path):
    sites = Sites(tmp_path)
    sites.sum({0: 1, 1: 2, 2: 3}, 1)
    sites.sum({0: 1, 1: 2, 2: 3}, 2)
    sites.restart()
    assert mean_return(sites.sum({0: 4, 1: 5, 2: 6}, 1)) == 5  # no update of the three is old
    first, second, _ = sites.sum({0: 1, 1: 2, 2: 300}, 2)
    assert "summed before" in first.cause and "summed before" in second.cause


def test_a_site_overwrites_no_file_of_its_owners_and_takes_no_other_task(tmp_path):
    (tmp_path / "sum-group.json").write_text("mine")
    masking = Masking(Config(site={"folder": str(tmp_path)}))
    assert "sum-group.json" in masking(TASK, None).cause
    assert (tmp_path / "sum-group.json").read_text() == "mine"
    assert "no task to diagnose" in masking(TASK.as_kind(Diagnose), None).cause


def test_a_lane_that_a_member_cannot_fill_shows_nothing_of_the_others():
    encoding, sound = SumEncoding(Config(), TASK), report_of(TASK, 0.5)
    unfinished = replace(report_of(TASK, 1000), metrics={"episodes": 0.0})
    total = added(map(encoding.of, [sound, unfinished, unfinished]), encoding.size)
    _, lanes = fixed_point.unpack(total, 0, 3)
    assert all(lane.denominator == 1 or fixed_point.is_noise(lane) for lane in lanes)
    report = encoding.report(encoding.without_noise(total, 3), 3)
    assert "return" not in report.metrics and report.metrics["unfinished"] == 2
    assert report.statistics.observations.mean.tolist() == [0, 0]


def test_lanes_add_up_to_their_stated_precision():
    rng, sites = np.random.default_rng(0), fixed_point.MOST_SITES
    narrow = rng.normal(size=(sites, 50)) * 10.0 ** rng.uniform(-9, 6, 50)
    narrow[:, :2] = 8_388_607, -8_388_607
    wide = [[Fraction(x) for x in (1e70, -1e70, rng.normal() * 1e-20)] for _ in range(sites)]
    total = sum(as_int(fixed_point.pack(*each)) for each in zip(narrow, wide, strict=True))
    packed = total.to_bytes(fixed_point.packed_size(50, 3), "little")
    small, large = fixed_point.unpack(packed, 50, sites)
    np.testing.assert_allclose(small, narrow.sum(0), rtol=1e-13, atol=sites * 2.0**-33)
    for found, column in zip(large, zip(*wide, strict=True), strict=True):
        assert abs(found - sum(column)) <= Fraction(sites, 2**129)


@pytest.mark.parametrize(
    ("narrow", "wide"), [([2.0**23], []), ([-(2.0**23)], []), ([np.nan], []), ([], [-1e75])]
)
def test_overflow_is_an_error(narrow, wide):
    with pytest.raises(fixed_point.Overflow):
        fixed_point.pack(np.array(narrow), list(map(Fraction, wide)))
