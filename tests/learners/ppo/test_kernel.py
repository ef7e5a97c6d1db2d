"""The fused kernel takes the steps that the plain learner takes."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from helpers import arrays, layout_of, small, train_here

import fedrac
from fedrac.learners.descent import Descent, minibatches
from fedrac.learners.ppo import fits
from fedrac.learners.ppo.fused import FusedEngine
from fedrac.learners.ppo.losses import Loss
from fedrac.learners.protocol import Steering
from fedrac.models import kernel
from fedrac.models.kernel import compiling
from fedrac.rollouts.trajectory import Rollout, Trajectory

SAMPLES, BETA = 300, 0.7
LOSS = Loss("kl", clip_range=0.1, max_ratio=1.3, entropy_bonus=0.05, critic_l2=0.02, options={})


@dataclass
class Case:
    network: str
    widths: tuple
    batch_size: int = 128
    choices: tuple = ()
    activation: str = "relu"
    objective: str = "kl"
    optimizer: str = "sgd"
    max_norm: float = 10.0
    steered: bool = False
    masked: bool = False

    def __post_init__(self):
        rng, outputs = np.random.default_rng(sum(self.widths)), self.widths[-1]
        stds = outputs if self.network == "actor" and not self.choices else 0
        layout = layout_of(self.widths, stds, self.activation)
        loss = replace(LOSS, objective=self.objective)
        self.learner = fits.FitPlan(
            self.network, layout, loss, self.optimizer, self.max_norm, self.choices
        )

        def normal(*shape):
            return rng.normal(size=shape).astype(np.float32)

        drew, seen = 0.2 * normal(layout.size), normal(SAMPLES, self.widths[0])
        self.start = drew + 0.05 * normal(layout.size)  # so that ratios reach their limits
        self.samples = fits.CriticSamples(seen, normal(SAMPLES))
        if self.network == "actor":
            raw_actions, masks = normal(SAMPLES, outputs), None
            if self.choices:
                raw_actions = rng.integers(self.choices, size=(SAMPLES, len(self.choices)))
            if self.masked:
                masks = normal(SAMPLES, outputs) > 0
                firsts = np.cumsum(self.choices) - self.choices
                np.put_along_axis(masks, firsts + raw_actions, True, 1)
            drawn = fits.old_policy(self.learner, drew, seen, raw_actions, masks)
            self.samples = fits.ActorSamples(seen, raw_actions, normal(SAMPLES), *drawn, masks)
        self.steps = Trajectory(seen, getattr(self.samples, "raw_actions", None), *[None] * 4)
        steering = Steering(3.0, 0.1 * normal(layout.size)) if self.steered else Steering()
        self.descent = Descent(minibatches(rng, SAMPLES, self.batch_size, 2), 0.003, steering)
        self.occasion = fits.LossContext(self.start, 1, np.uint32(0), BETA)

    def fused(self):
        assert FusedEngine.covers(self.learner)
        engine = FusedEngine(self.learner, Rollout(self.steps, []))
        return lambda: engine.fit(self.start, self.samples, self.descent, self.occasion)

    def check(self):
        occasion = self.occasion
        plain = fits.fit(self.learner, self.start, self.samples, self.descent, occasion)
        moved, fused = plain - self.start, self.fused()
        for _ in range(2):  # nothing is left over from the first call
            ours = fused() - self.start
            np.testing.assert_allclose(ours, moved, atol=1e-3 * abs(moved).max())
        both = [kind(self.learner, Rollout(self.steps, [])) for kind in (FusedEngine, fits.Engine)]
        ours, theirs = (e.measure(np.asarray(plain), self.samples, occasion) for e in both)
        assert ours == pytest.approx({name: float(x) for name, x in theirs.items()}, rel=1e-3)
        if self.network == "actor":
            ours, theirs = (e.old_policy(self.start, self.samples.masks) for e in both)
            np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4, atol=1e-5)


CASES = {
    "the cars' critic": ("critic", (2, 64, 64, 1), {}),
    "no hidden layer": ("critic", (5, 1), {"batch_size": 1}),
    "a clipped gradient": ("critic", (9, 13, 1), {"max_norm": 0.1, "batch_size": 999}),
    "steered Adam": ("critic", (3, 7, 1), {"optimizer": "adam", "steered": True, "batch_size": 50}),
    "a deep actor": ("actor", (11, 20, 10, 5, 3), {"steered": True, "batch_size": 90}),
    "a clipped ratio": ("actor", (3, 6, 2), {"objective": "clip", "activation": "tanh"}),
    "one choice": ("actor", (4, 8, 3), {"choices": (3,), "objective": "clip", "batch_size": 32}),
    "masked choices": ("actor", (4, 8, 7), {"choices": (2, 4, 1), "masked": True}),
}


@pytest.mark.parametrize(("network", "widths", "options"), CASES.values(), ids=CASES)
def test_it_ends_where_the_plain_learner_does(network, widths, options):
    Case(network, widths, **options).check()


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_and_with_any_cpus_vectors(lanes, monkeypatch):
    features, _ = compiling._host()
    monkeypatch.setattr(compiling, "_host", lambda: (features, lanes))
    compiling._compiled.cache_clear()
    Case("actor", (3, 7, 2), optimizer="adam").check()
    compiling._compiled.cache_clear()


@pytest.mark.parametrize("name", ["the cars' critic", "a clipped ratio", "masked choices"])
def test_a_nan_shows_in_the_weights(name):
    network, widths, options = CASES[name]
    case = Case(network, widths, **options)
    case.samples.observations[case.descent.batches[0, 0], 0] = np.nan
    assert np.isnan(case.fused()()).all()


def test_a_users_loss_and_a_wide_network_are_left_to_the_plain_learner():
    class Own(Loss):
        pass

    case = Case("critic", (2, 4, 1))
    assert not FusedEngine.covers(case.learner._replace(loss=Own(**vars(LOSS))))
    assert not FusedEngine.covers(case.learner._replace(layout=layout_of((2, 1024, 1))))


def test_a_setting_turns_it_off(tmp_path, monkeypatch):
    fused = arrays(train_here(small(), tmp_path / "fused").folder)
    monkeypatch.delattr(kernel, "fit")
    plain = arrays(train_here(small({"ppo.fused": False}), tmp_path / "plain").folder)
    np.testing.assert_allclose(fused["critic"], plain["critic"], atol=1e-4)


def test_damaged_machine_code_in_the_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDRAC_CACHE", str(tmp_path))
    case, results = Case("critic", (2, 1)), []
    for _ in range(2):
        compiling._compiled.cache_clear()
        results.append(case.fused()())
        [entry] = (tmp_path / "kernels").iterdir()
        entry.write_bytes(entry.read_bytes()[:-200])
    np.testing.assert_array_equal(*results)


def test_a_run_without_the_kernel_never_imports_llvmlite(tmp_path, monkeypatch):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('llvmlite was imported')")
    monkeypatch.syspath_prepend(tmp_path)  # spawned workers take the path over
    population = {"env": "Pendulum-v1", "clients": 2, "envs_per_client": 2}

    def train(fused):
        config = fedrac.Config(
            population=population | {"fast_paths": False},
            federation={"rounds": 1},
            ppo={"steps": 400, "fused": fused},
            evaluation={"episodes": 1},
        )
        return fedrac.train(config, out=tmp_path / f"fused-{fused}", workers=1)

    assert train(fused=False).metrics[-1]["clients"] == [0, 1]
    with pytest.raises((fedrac.RunFailed, fedrac.BadInput), match="llvmlite was imported"):
        train(fused=True)
