"""Run any client's tasks in this process, and turn whatever goes wrong into a Failure."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from fedrac.config import Config
from fedrac.core.errors import BadInput, import_extra
from fedrac.core.plugins import users_traceback
from fedrac.core.runtime import prepare_process
from fedrac.federation.client.diagnostics import diagnose
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.imitation import demonstrate, imitate
from fedrac.federation.client.noise import capped, uncapped
from fedrac.federation.client.probes import probe
from fedrac.federation.client.scoring import score
from fedrac.federation.client.update import Forgotten, calibrate, collect, local_update
from fedrac.federation.messages import (
    Failure,
    FailureCode,
    Outcome,
    Report,
    Task,
    with_local_settings,
)
from fedrac.population.arguments import check_arguments
from fedrac.population.clients import Params
from fedrac.population.context import context_of
from fedrac.population.controller import controller_maker
from fedrac.population.factory import returning_home
from fedrac.rollouts.normalisers import refuse_known_normalisers
from fedrac.rollouts.trajectory import BadStep, Misfit

if TYPE_CHECKING:
    from fedrac.federation.client.masking import Masking

NO_CONTROLLER = (
    "This run starts from a controller (federation.start), and there is none. "
    "Name it as module:callable, with population.controller."
)


class Host:
    """Any host can run any task, and run it again, to the same outcome."""

    def __init__(self, config: Config, clients: Sequence[Params]) -> None:
        prepare_process()
        self.config = config
        self.environments = Environments(config, clients)
        self._masking: Masking | None = None
        if config.privacy.secure_aggregation:
            masking = import_extra("fedrac.federation.client.masking", "privacy")
            self._masking = masking.Masking(config)

    def __call__(self, task: Task) -> Outcome:
        outcome = self._masking(task, self._run) if self._masking else self._run(task)
        if isinstance(outcome, Report) and task.client in self.environments.kept_alive:
            return replace(outcome, kept_alive=True)
        return outcome

    def close(self) -> None:
        self.environments.close()

    def _run(self, task: Task) -> Outcome:
        try:
            config = with_local_settings(self.config, task.settings)
            task = self._with_context(task)
            if config.site.folder and task.kind not in ("train", "diagnose"):
                self.environments.close()  # the task opens its own, and a site holds only one
            run = capped(config, task)
            with returning_home():
                report = uncapped(HANDLERS[task.kind](config, self.environments, run), task, run)
        except BadInput as error:
            return Failure(task.client, str(error), code=FailureCode.BAD_INPUT)
        except Forgotten:
            return Failure.forgot(task.client)
        except Misfit as error:
            return Failure(task.client, str(error), code=FailureCode.MISFIT)
        except BadStep as error:
            return Failure(task.client, str(error))
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            return Failure(task.client, cause, users_traceback(error))
        if task.spaces and task.context:
            noticed = task.spaces.told.warnings(task.context)
            return replace(report, warnings=(*report.warnings, *noticed))
        return report

    def _with_context(self, task: Task) -> Task:
        if not (task.spaces and task.spaces.context):
            return task
        params = self.environments.clients[task.client]
        return replace(task, context=context_of(self.config, task.spaces.told.names, params))


def _describe(config: Config, environments: Environments, task: Task) -> Report:
    check_arguments(config, environments.clients[task.client])
    if config.population.controller:  # so that one which cannot be made is refused at once
        controller_maker(config, environments.clients[task.client])()
    elif config.federation.start == "controller" and not config.start_from:
        raise BadInput(NO_CONTROLLER)
    with closing(environments.open(task)) as simulator:
        refuse_known_normalisers(config, getattr(simulator, "env", None))
        return task.answer(spaces=simulator.spaces)


HANDLERS = {
    "describe": _describe,
    "probe": probe,
    "calibrate": calibrate,
    "demonstrate": demonstrate,
    "imitate": imitate,
    "collect": collect,
    "train": local_update,
    "diagnose": diagnose,
    "evaluate": score,
    "score": score,
}
