"""Where tasks run. Each backend is a context manager that yields a function: tasks → outcomes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from fedrac.config import Config
from fedrac.federation.tasks import Backend
from fedrac.population.clients import Params

OpenBackend = Callable[[Config, Sequence[Params]], AbstractContextManager[Backend]]
