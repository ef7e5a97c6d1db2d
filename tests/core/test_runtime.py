import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from helpers import small_on, train_here
from probes import Spaced

import fedrac
from fedrac.core import moments


def test_a_process_outlives_an_unknown_flag_and_a_torn_cache_entry(tmp_path):
    (cache := tmp_path / "compiled").mkdir()
    (cache / "torn-cache").write_bytes(b"half")
    script = """
import os, jax
from fedrac.core import runtime
runtime.XLA_FLAGS.append("--xla_cpu_long_gone=true")
runtime.prepare_process()
print(jax.jit(lambda x: x + 1)(1), os.environ["XLA_FLAGS"])
"""
    environment = os.environ | {"FEDRAC_CACHE": str(tmp_path), "XLA_FLAGS": "--xla_misspelt"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.stdout.startswith("2 --xla_cpu_multi_thread_eigen=false"), result.stderr
    assert "refuses --xla_misspelt in XLA_FLAGS" in result.stderr
    assert list(cache.glob("jit*-cache"))


def test_the_memory_to_spare_follows_ulimit():
    script = """
import resource
from fedrac.core.runtime import spare_bytes
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
print(spare_bytes())
"""
    assert 5e8 < int(subprocess.check_output([sys.executable, "-c", script])) < 8e8


def test_a_rollout_that_would_not_fit_in_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fedrac.federation.client.memory_check.spare_bytes", lambda: 2 * 10**9)
    pictures = spaces.Box(0, 255, (84, 84, 3), np.float32)
    config = small_on(lambda: Spaced(pictures, spaces.Discrete(2)), {"ppo.steps": 9000})
    with pytest.raises(fedrac.BadInput, match=r"5\.3 GB.*ppo\.steps to 3,374"):
        train_here(config, tmp_path)


def test_the_moments_of_many_numbers_are_taken_in_parts_to_the_same_bits(monkeypatch):
    samples = np.random.default_rng(0).normal(size=(300, 7)).astype(np.float32)
    whole = moments.Moments.of(samples)
    monkeypatch.setattr(moments, "NUMBERS_AT_ONCE", 100)
    np.testing.assert_equal(vars(moments.Moments.of(samples)), vars(whole))
