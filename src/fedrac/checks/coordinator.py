"""Have one client's environment probed before round 1, and act on what is found."""

from dataclasses import replace

from fedrac.config.checks import refusal
from fedrac.core.errors import BadInput
from fedrac.federation.outcomes import Failure, FailureCode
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
    env = config.population.env
    if env is None or config.site.folder or str(env).startswith("fedrac.envs."):
        return state
    sound = [client for client in calibration_order(send) if client not in send.ever_failed]
    for outcome in send.backend(plan_to_act(Probe, state, sound[:1])):
        if isinstance(outcome, Failure):
            if outcome.code == FailureCode.BAD_INPUT:
                raise BadInput(outcome.cause)
            continue
        if outcome.kept_alive and config.privacy.epsilon and not config.population.keep_alive:
            # One client must not decide how the others train.
            raise refusal("ignored-seed", f"{REPLAYS} Or set population.keep_alive = true.")
        for warning in outcome.warnings:
            send.warn(outcome.client, warning)
        state = replace(state, keep_alive=outcome.kept_alive)
    return state
