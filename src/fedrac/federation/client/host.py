"""Run any client's tasks in this process, and turn whatever goes wrong into a Failure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedrac.config import Config
from fedrac.config.local import with_local_settings
from fedrac.core.errors import BadInput
from fedrac.core.plugins import users_traceback
from fedrac.core.runtime import prepare_process
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.noise import capped, with_cap_warning
from fedrac.federation.client.update import Forgotten
from fedrac.federation.outcomes import Failure, FailureCode, Outcome, Report
from fedrac.federation.tasks import Diagnose, PolicyTask, Task, Train
from fedrac.population.clients import Params
from fedrac.population.context import context_of
from fedrac.population.factory import returning_home
from fedrac.rollouts.trajectory import BadStep, Misfit

Handler = Callable[[Config, Environments, Any], Report]  # takes its own kind of task
Guard = Callable[[Task, Callable[[Task], Outcome]], Outcome]


class Host:
    """Runs clients' tasks. Any host can run any task, and run it again, to the same outcome.

    Args:
        config: The run's settings.
        clients: Each client's parameters.
        handlers: The function that does each kind of task.
        guard: Gets each task and the function that runs it, and decides what leaves the client.
    """

    def __init__(
        self,
        config: Config,
        clients: Sequence[Params],
        handlers: Mapping[type[Task], Handler],
        guard: Guard | None = None,
    ) -> None:
        prepare_process()
        self.config = config
        self.environments = Environments(config, clients)
        self._handlers = handlers
        self._guard = guard

    def __call__(self, task: Task) -> Outcome:
        """Run `task`, and return its report or its failure."""
        outcome = self._guard(task, self._run) if self._guard else self._run(task)
        if isinstance(outcome, Report) and task.client in self.environments.kept_alive:
            return replace(outcome, kept_alive=True)
        return outcome

    def close(self) -> None:
        self.environments.close()

    def _run(self, task: Task) -> Outcome:
        try:
            config = with_local_settings(self.config, task.settings)
            task = self._with_context(task)
            if config.site.folder and not isinstance(task, Train | Diagnose):
                self.environments.close()  # the task opens its own, and a site holds only one
            run = capped(config, task)
            handle = self._handlers[type(task)]
            with returning_home():
                report = with_cap_warning(handle(config, self.environments, run), task, run)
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
        if trial_steps := self.environments.trial_steps:
            self.environments.trial_steps = 0
            report = replace(report, trial_steps=trial_steps)
        if isinstance(task, PolicyTask) and task.context:
            noticed = task.spaces.told.warnings(task.context)
            return replace(report, warnings=(*report.warnings, *noticed))
        return report

    def _with_context(self, task: Task) -> Task:
        if not (isinstance(task, PolicyTask) and task.spaces.context):
            return task
        params = self.environments.clients[task.client]
        return replace(task, context=context_of(self.config, task.spaces.told.names, params))
