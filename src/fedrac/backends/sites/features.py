"""What came after version 1 of the protocol. A site that lacks what a run uses must upgrade."""

from collections.abc import Mapping

from fedrac.backends.sites.protocol import HEARTBEATS, KNOWS_HEADER
from fedrac.backends.sites.requirements import requirements_of
from fedrac.config import Config
from fedrac.config.tags import Tag, off_default, tagged

LOCAL_SETTINGS = "local_settings"
ACTION_MASKS = "action_masks"  # a run needs it from when any site has reported masks
MANY_CRITICS = "diagnostics_of_many_sites"
FULLER_REPORTS = "fuller_reports"  # no run needs it: a site sends them if its coordinator knows it
SCORES = "scores"  # nor this: an older site is simply never asked to score a reference
ENDINGS = "episode_endings"  # nor this, but no controller is compared without them
BEST_POLICY = "best_policy"  # nor this: /task/best
PROGRESS = "progress"  # nor this: /alive/stepping
CONTINUED_START = "continued_start"  # nor this: an older site is asked for its controller
REQUIREMENTS = "population.keep_alive/timeout/fast_paths/wrappers"
SUM_GROUPS = "secure_aggregation_in_groups"

# A client's code, and the flag with which a site names its own copy. Code is never sent.
CLIENT_CODE = {"ppo.loss": "--loss", "federation.transform": "--transform"}


def known_header() -> dict[str, str]:
    others = [LOCAL_SETTINGS, ACTION_MASKS, MANY_CRITICS, FULLER_REPORTS, SCORES, HEARTBEATS]
    others += [ENDINGS, BEST_POLICY, PROGRESS, CONTINUED_START, REQUIREMENTS, SUM_GROUPS]
    return {KNOWS_HEADER: ",".join([*_settings(), *others])}


def known_to(headers: Mapping[str, str]) -> set[str]:
    return set(headers.get(KNOWS_HEADER, "").split(","))


def settings_in_use(config: Config) -> set[str]:
    used = set(off_default(config, _settings()))
    if requirements_of(config.population):
        used.add(REQUIREMENTS)
    if config.privacy.secure_aggregation:
        used.add(SUM_GROUPS)
    return used


def _settings() -> list[str]:
    return [*tagged(Config, Tag.SHARED_IF_USED), *CLIENT_CODE]
