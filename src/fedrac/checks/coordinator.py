"""Have one client's environment probed before round 1, and act on what is found."""

from dataclasses import replace

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.core.errors import BadInput
from fedrac.core.plugins import is_built_in
from fedrac.federation.outcomes import FailureCode, Report
from fedrac.federation.server.dispatch import Dispatcher, plan_to_act
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.state import State
from fedrac.federation.tasks import Probe
from fedrac.rollouts.randomness import REPLAYS


def probed(send: Dispatcher, state: State) -> State:
    """Return `state` with what the probe puts right, or raise BadInput for what it cannot.

    Sites are not probed, as their machines may be real, and nor are fedrac's own environments. A
    probe that fails is no failure of the client's: training will meet any real fault itself.
    """
    config = send.config
    if _may_be_real(config) or str(config.population.env).startswith("fedrac.envs."):
        return state
    for outcome in _probe(send, state, only_repeats=False):
        if outcome.kept_alive and config.privacy.epsilon and not config.population.keep_alive:
            # One client must not decide how the others train.
            raise refusal("ignored-seed", f"{REPLAYS} Or set population.keep_alive = true.")
        for warning in outcome.warnings:
            send.warn(outcome.client, warning)
        state = replace(state, keep_alive=outcome.kept_alive)
    return state


def episodes_repeat(send: Dispatcher, state: State) -> bool | None:
    """Return whether a seed brings an episode back, or None for machines that may be real.

    Only a comparison with the controller needs to know, so no other run spends a step on it.
    """
    config = send.config
    if config.privacy.secure_aggregation:
        return True
    if _may_be_real(config):
        return None
    if "controller" not in config.references or is_built_in(config.population.env):
        return True
    return not any(report.warnings for report in _probe(send, state, only_repeats=True))


def _may_be_real(config: Config) -> bool:
    return config.population.env is None or bool(config.site.folder)


def _probe(send: Dispatcher, state: State, only_repeats: bool) -> list[Report]:
    """Return one client's report, or none if its probe fails."""
    sound = [client for client in calibration_order(send) if client not in send.ever_failed]
    tasks = plan_to_act(Probe, state, sound[:1], only_repeats=only_repeats)
    reports = []
    for outcome in send.backend(tasks):
        if isinstance(outcome, Report):
            reports.append(outcome)
            send.count_steps(tasks[0], [outcome])
        elif outcome.code == FailureCode.BAD_INPUT:
            raise BadInput(outcome.cause)
    return reports
