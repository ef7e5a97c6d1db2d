"""The words that the coordinator and its sites agree on."""

from http import HTTPStatus

VERSION = "2"  # raise it with every change to a message, as both sides must have the same

VERSION_HEADER = "fedrac-protocol"
SESSION_HEADER = "fedrac-session"
TICKET_HEADER = "fedrac-ticket"
LEAVING_HEADER = "fedrac-leaving"  # on a report: the site stops, so it wants no next task
HAS_HEADER = "fedrac-has"  # the number of rounds behind the networks that a site holds
HAS_NONE = "none"
RUN_HEADER = "fedrac-run"  # on the terms: the run's identity
IMITATION_HEADER = "fedrac-imitation"  # on a task: how the run began from a controller
CONTROLLER_HEADER = "fedrac-controller"  # on joining: the site names a controller
FINAL_TICKET = "final"  # comes with the policy, in place of a task
LATEST_TICKET = "latest"  # comes with networks to keep, in the form of a task

POLL_SECONDS = 20  # short of the idle limits of most firewalls
BEAT_SECONDS = 5
MISSED_BEATS = 3
BEATS_A_SECOND = 100
MAX_JSON_BYTES = 1_000_000
MAX_MESSAGE_LENGTH = 1000

BAD_TOKEN = HTTPStatus.UNAUTHORIZED
OTHER_VERSION = HTTPStatus.UPGRADE_REQUIRED
OTHER_SPACES = HTTPStatus.PRECONDITION_FAILED
REPLACED = HTTPStatus.CONFLICT
JOIN_AGAIN = HTTPStatus.GONE
LEFT_OUT = HTTPStatus.UNPROCESSABLE_ENTITY
REFUSALS = (BAD_TOKEN, OTHER_VERSION, OTHER_SPACES, REPLACED, JOIN_AGAIN, LEFT_OUT)
CLOSING = HTTPStatus.SERVICE_UNAVAILABLE


class Refusal(Exception):
    """The coordinator's no, as it is raised on either side."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(printable(message))
        self.status = status


class Malformed(ValueError):
    """A message breaks the protocol. The text never quotes it."""


def printable(text: str) -> str:
    """Return the other side's text without what could forge a log line or steer a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:MAX_MESSAGE_LENGTH])
