import kilns
import pytest

from fedrac.imitation import learner


@pytest.fixture(autouse=True)
def _quick_and_counted(monkeypatch, no_workers):
    monkeypatch.setattr(learner, "EXCHANGES", 150)
    monkeypatch.setattr(kilns, "taken", [])
    monkeypatch.setattr(kilns.Drip, "trips", 0)
