"""Have one client's environment probed before round 1, and pass on what is found."""

from fedrac.federation.messages import Report
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.server.transitions import plan_to_act
from fedrac.federation.state import State


def point_out_pitfalls(send: Dispatcher, state: State) -> None:
    """Not on sites, whose machines may be real, nor in fedrac's own environments.

    A probe that fails is no failure of the client's: training will meet any real fault itself.
    """
    env = send.config.population.env
    if env is None or send.config.site.folder or str(env).startswith("fedrac.envs."):
        return
    sound = [client for client in calibration_order(send) if client not in send.ever_failed]
    for outcome in send.backend(plan_to_act("probe", state, sound[:1])):
        for warning in outcome.warnings if isinstance(outcome, Report) else ():
            send.warn(outcome.client, warning)
