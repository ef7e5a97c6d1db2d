"""The user's own rules for a machine: `population.controller`, and `safety.guard`."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from operator import attrgetter
from typing import Any, NamedTuple

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.plugins import UNNAMED, blaming, load_callable, name_of
from fedrac.population.arguments import environment_arguments
from fedrac.population.clients import Params
from fedrac.population.factory import visiting_home

Act = Callable[..., Any]  # a function of the environment's own observation


class Rule(NamedTuple):
    """A setting that names what makes a function of the observation."""

    setting: str
    method: str  # that function's name, where an object has it

    def maker(self, config: Config, params: Params) -> Callable[[], Act]:
        """Return what makes a client's function afresh, so that episodes share no state."""
        make = self._load(config)
        title = self._title(config)
        arguments = self.arguments(config, params)

        def made() -> Act:
            with blaming(title), visiting_home():
                rule = make(**deepcopy(arguments))
            if not callable(function := getattr(rule, self.method, rule)):
                raise BadInput(f"{title} returned {rule!r:.60}. {self._contract}")
            return function

        return made

    def arguments(self, config: Config, params: Params) -> Params:
        """Return those of a client's arguments that it takes. Without the setting, none."""
        if not attrgetter(self.setting)(config):
            return {}
        given = environment_arguments(config, params)
        if (column := config.population.name_column) in params:
            given[column] = params[column]
        signature = inspect.signature(self._load(config))
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        arguments = {n: x for n, x in given.items() if takes_all or n in signature.parameters}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise BadInput(
                f"{self._title(config)} cannot be made: {error}. {self._contract} "
                f"The client's arguments are: {', '.join(given) or 'none'}."
            ) from None
        return arguments

    @property
    def _noun(self) -> str:
        return self.setting.partition(".")[2]

    @property
    def _contract(self) -> str:
        return (
            "It is called with those of a client's arguments that it names, "
            f"and returns {self.method}(observation)."
        )

    def _title(self, config: Config) -> str:
        return f"The {self._noun} {name_of(attrgetter(self.setting)(config))}"

    def _load(self, config: Config) -> Callable[..., Any]:
        given = attrgetter(self.setting)(config)
        if given == UNNAMED:
            raise BadInput(
                f"This run's {self.setting} was a Python object, which no file holds. In "
                f"Python, pass it again: fedrac.resume(folder, {self._noun}=…), or "
                f'fedrac.evaluate(folder, settings={{"{self.setting}": …}}).'
            )
        return given if callable(given) else load_callable(given, config.import_path)


CONTROLLER = Rule("population.controller", "act")
GUARD = Rule("safety.guard", "unsafe")
