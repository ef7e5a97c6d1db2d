"""FedPer (Arivazhagan and others, 2019): clients share all but each network's last layer."""

from collections.abc import Iterable

from fedrac.federation.server.strategies import FedAvg


class FedPer(FedAvg):
    """FedAvg, with a last layer that stays with each client."""

    def private_parts(self) -> Iterable[str]:
        """Return the network's last array, and any others of its layer, as in "2/weights"."""
        names = [name for name in self.scope.layout if name != "log_std"]
        last_layer = names[-1].partition("/")[0]
        return [name for name in names if name.partition("/")[0] == last_layer]
