"""The file that `join --out` names, which follows the site's policy."""

import logging
import os
import stat
from pathlib import Path

from fedrac.core.errors import BadInput
from fedrac.core.files import replacing
from fedrac.models.policy import POLICY_FILE, load_policy
from fedrac.store.folder import RunFolder
from fedrac.store.site import LAST_POLICY

log = logging.getLogger("fedrac")

NAME_IT = "Give --out FILE, to say where this site's policy should go."


class Output:
    """A file that the user named is always replaced. The default one must be fedrac's own."""

    def __init__(self, named: Path | None, last: bool = False) -> None:
        """With `last`, the file ends as the run's last policy in place of its best."""
        self.path, self.last = named or Path(POLICY_FILE), last
        self._is_named = named is not None
        self._expected: bytes | None = None  # what the default file held when it was last seen
        parent = self.path.parent
        if self.path.is_dir() or not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise BadInput(f"The policy cannot be saved at {self.path}. Give --out a file's name.")
        self._refuse_a_users_file()

    def check_beside(self, folder: Path) -> None:
        """Refuse a default file that is the policy of a run other than the site's own `folder`."""
        here = RunFolder(self.path.parent)
        is_a_runs = here.checkpoint.exists() and here.config.exists()
        if is_a_runs and not self._is_named and here.path.resolve() != folder.resolve():
            raise BadInput(f"{self.path} belongs to the run in this directory. {NAME_IT}")

    def open(self) -> None:
        """Take the file over as it is now."""
        self._refuse_a_users_file()
        self._expected = None if self._is_named else self._content()

    def write(self, policy: bytes, folder: Path) -> None:
        """Replace the file, or give way if something else has written the default one.

        Only its owner can read a new file. One that is replaced keeps its permissions.
        """
        if not self._is_named and self._content() not in (None, self._expected, policy):
            taken = self.path
            self.path = folder / (LAST_POLICY if self.last else POLICY_FILE)
            self._is_named = True
            log.warning(f"Something else writes {taken}, so this site's policy is {self.path}.")
        with replacing(self.path, private=True) as scratch:
            scratch.write_bytes(policy)
            if self.path.is_file():
                scratch.chmod(stat.S_IMODE(self.path.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        self._expected = policy

    def _content(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None

    def _refuse_a_users_file(self) -> None:
        if self._is_named or not os.path.lexists(self.path):
            return
        try:
            load_policy(self.path)
        except BadInput:
            raise BadInput(
                f"{self.path} is here already, and is no policy of fedrac's. {NAME_IT}"
            ) from None
