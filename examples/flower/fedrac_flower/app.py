"""Flower carries fedrac's messages, and fedrac does the rest."""

from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedrac.backends.flower.node import answer
from fedrac.config import load_config
from fedrac.runs.flower import train_on_nodes

server = ServerApp()
client = ClientApp()


@server.main()
def coordinate(grid: Grid, context: Context) -> None:
    settings = str(context.run_config["settings"])
    bundled = Path(__file__).parents[1] / settings
    config = load_config(bundled if bundled.is_file() else settings)
    run = train_on_nodes(config, Path(str(context.run_config["out"])), Courier(grid))
    print(f"The run is in {run.folder.resolve()}")


@client.query()
def take_part(message: Message, context: Context) -> Message:
    return Message(packed(answer(context.node_config, unpacked(message))), reply_to=message)


class Courier:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def nodes(self) -> list[int]:
        return list(self.grid.get_node_ids())

    def send(self, envelopes, seconds: float) -> dict[int, dict]:
        messages = [
            Message(packed(envelope), node, "query", ttl=seconds)
            for node, envelope in envelopes.items()
        ]
        replies = self.grid.send_and_receive(messages, timeout=seconds)
        return {r.metadata.src_node_id: unpacked(r) for r in replies if not r.has_error()}


def packed(envelope: dict) -> RecordDict:
    return RecordDict({"fedrac": ConfigRecord(envelope)})


def unpacked(message: Message) -> dict:
    return dict(message.content.config_records.get("fedrac", {}))
