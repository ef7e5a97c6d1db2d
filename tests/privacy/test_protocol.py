"""The protocol and the encoding by themselves."""

import secrets
from fractions import Fraction

import numpy as np
import pytest

from fedrac.federation.privacy import fixed_point
from fedrac.federation.privacy.masks import SEED, Participant, Refused, _mask, secure_sum

SIZE = 64


def as_int(number):
    return int.from_bytes(number, "little")


class Sites:
    def __init__(self, count, drops=None, tamper=lambda step, site, parcels: parcels):
        self.numbers = {3 * site: secrets.token_bytes(SIZE) for site in range(count)}
        self.sites = {site: Participant(site, number) for site, number in self.numbers.items()}
        self.drops, self.tamper, self.heard = drops or {}, tamper, {}

    def ask(self, step, parcels):
        self.heard[step] = answers = {
            site: self.tamper(step, site, getattr(self.sites[site], step)(own))
            for site, own in parcels.items()
        }
        return {site: own for site, own in answers.items() if self.drops.get(site) != step}

    def sum(self, quorum=0):
        adverts = {site: each.advert for site, each in self.sites.items()}
        return secure_sum(self.ask, adverts, SIZE, quorum)


@pytest.mark.parametrize(
    ("drops", "missing"),
    [
        ({}, []),
        ({0: "share"}, [0]),
        ({6: "mask"}, [6]),
        ({3: "unmask"}, []),
        ({0: "mask", 9: "share", 18: "mask"}, [0, 9, 18]),
    ],
)
def test_the_sum_is_exact_whoever_drops(drops, missing):
    sites = Sites(7, drops)
    counted, total = sites.sum()
    assert counted == [site for site in sites.numbers if site not in missing]
    assert as_int(total) == sum(as_int(sites.numbers[site]) for site in counted) % 256**SIZE


@pytest.mark.parametrize("step", ["share", "mask", "unmask"])
def test_too_few_fail_and_reveal_no_share_before_the_last_step(step):
    sites = Sites(4, {0: step, 3: step})
    with pytest.raises(Refused, match="2 sites sent"):
        sites.sum()
    assert ("unmask" in sites.heard) == (step == "unmask")


def test_the_quorum_is_checked_before_any_mask_comes_off():
    sites = Sites(6, {0: "mask"})
    with pytest.raises(Refused, match="it takes 6"):
        sites.sum(quorum=6)
    assert "unmask" not in sites.heard


def test_a_late_number_stays_under_its_own_mask():
    """With site 0's pair masks known, its late number is what a second sum would add."""
    sites = Sites(5, {0: "mask"})
    _, total = sites.sum()
    late = as_int(sites.heard["mask"][0][0])
    everyone = sum(as_int(answer[site]) for site, answer in sites.heard["mask"].items())
    others = sum(_mask(each._own_seed, SIZE) for site, each in sites.sites.items() if site)
    guess = (everyone - others - as_int(total)) % 256**SIZE
    truth = as_int(sites.numbers[0])
    assert truth not in (guess, late)
    assert (guess - _mask(sites.sites[0]._own_seed, SIZE)) % 256**SIZE == truth
    with pytest.raises(Refused, match="out of turn"):
        sites.sites[3].unmask(list(sites.numbers))  # which would give the other kind of share


def test_a_site_refuses_a_small_sum_and_a_second_masking():
    sites = Sites(6)
    roster = {site: each.advert for site, each in sites.sites.items()}
    with pytest.raises(Refused, match="under 3"):
        Participant(0, b"").share({site: roster[site] for site in (0, 3)})
    sealed = sites.ask("share", dict.fromkeys(roster, roster))
    inbox = {site: {p: sealed[p][site] for p in sealed if p != site} for site in roster}
    sites.ask("mask", inbox)
    with pytest.raises(Refused, match="out of turn"):
        sites.sites[0].mask(inbox[0])
    with pytest.raises(Refused, match="under 4"):
        sites.sites[3].unmask([3, 6, 9])


@pytest.mark.parametrize("dropped", [{}, {6: "mask"}])
def test_a_wrong_share_is_noticed(dropped):
    def tamper(step, site, parcels):
        return parcels | {6: bytes(SEED)} if (step, site) == ("unmask", 0) else parcels

    with pytest.raises(Refused, match="site 6's mask"):
        Sites(5, dropped, tamper).sum()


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
