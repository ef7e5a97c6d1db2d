import pytest

from fedrac import BadInput, Config
from fedrac.config.checks import CHECKS


def test_every_check_can_be_allowed():
    assert Config(population={"allow": list(CHECKS)}).population.allow == list(CHECKS)


@pytest.mark.parametrize(
    ("given", "message"),
    [(["unused-arguments"], "Did you mean 'unused-argument'"), ("unused-argument", "give a list")],
)
def test_a_mistaken_name_is_refused_with_its_cure(given, message):
    with pytest.raises(BadInput, match=message):
        Config(population={"allow": given})
