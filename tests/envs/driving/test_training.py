import numpy as np
import pytest
from safetensors.numpy import load_file

import fedrac


def test_workers_and_a_resume_leave_the_same_arrays(town, wake, tmp_path):
    maps = tmp_path / "maps"
    maps.mkdir()
    for path in (town, wake):
        (maps / path.name).write_bytes(path.read_bytes())
    settings = {
        "population.maps": str(maps),
        "population.kwargs.episode_steps": 24,  # so that a rollout holds unseeded resets too
        "ppo.steps": 64,
        "ppo.epochs": 1,
        "ppo.actor_hidden": [8],
        "ppo.critic_hidden": [8],
    }

    def arrays(run):
        return load_file(tmp_path / run / "checkpoint.safetensors")

    fedrac.train("hong-kong", tmp_path / "whole", rounds=3, settings=settings, workers=1)
    fedrac.train("hong-kong", tmp_path / "parts", rounds=1, settings=settings, workers=2)
    assert any(not np.array_equal(a, arrays("whole")[name]) for name, a in arrays("parts").items())
    fedrac.resume(tmp_path / "parts", rounds=3, workers=2)
    np.testing.assert_equal(arrays("parts"), arrays("whole"))

    clients = fedrac.evaluate(tmp_path / "whole", workers=1)["clients"]
    assert [client["params"]["car"] for client in clients] == ["weak", "strong"] * 2


def test_a_map_past_a_limit_is_refused_before_any_client_starts(town, tmp_path):
    (tmp_path / "a.osm").write_bytes(town.read_bytes())
    (tmp_path / "z.osm").write_text("<osm>" + "<a>" * 100)
    with pytest.raises(fedrac.BadInput, match=r"^\S*z\.osm: .*16 levels"):
        fedrac.train("hong-kong", tmp_path / "run", settings={"population.maps": str(tmp_path)})
    assert not (tmp_path / "run").exists()
