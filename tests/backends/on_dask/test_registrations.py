import csv
import subprocess
import sys

from helpers import SMALL

BRIEF = SMALL | {"population.clients": 1, "federation.clients_per_round": 1}
BRIEF |= {"federation.rounds": 1, "evaluation.references": []}

PAID = """
import gymnasium

class Paid(gymnasium.Wrapper):
    metadata = {"render_modes": []}  # Gymnasium 1.0 registers no wrapper without it

    def __init__(self, pay):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=10))
        self.pay = pay

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, self.pay, *rest
"""

SCRIPT = f"""
import sys, gymnasium, fedrac, paid

gymnasium.register("Named-v0", "paid:Paid", kwargs={{"pay": 1.0}})
gymnasium.register("Given-v0", paid.Paid, kwargs={{"pay": 2.0}})
where = {{"scheduler": sys.argv[1]}}

# An id that the run never makes, and whose module the workers lack, must not stop it.
sys.modules["only_here"] = only_here = type(sys)("only_here")
exec("def make(): pass", only_here.__dict__)
gymnasium.register("Unused-v0", only_here.make)

config = fedrac.Config(population={{"env": lambda: gymnasium.make("Given-v0")}})
print(fedrac.train(config, "run", settings={BRIEF}, rounds=1, **where).mean_return)

# A script's functions still share its globals on a worker.
wage = {{"pay": 0.0}}
gymnasium.register("Shared-v0", lambda: paid.Paid(**wage))
config = fedrac.Config(
    population={{"env": lambda: wage.update(pay=3.0) or gymnasium.make("Shared-v0")}}
)
print(fedrac.train(config, "shared", settings={BRIEF}, rounds=1, workers=1).mean_return)

grid = {{"study.seeds": 1, "study.grid.population.env": ["Named-v0", "Given-v0"]}}
fedrac.run_study("empty.toml", "here", settings={BRIEF} | grid, workers=1)
fedrac.run_study("empty.toml", "there", settings={BRIEF} | grid, **where)
"""


def test_ids_that_a_program_registers_reach_every_worker(cluster, tmp_path):
    for name, text in {"paid.py": PAID, "script.py": SCRIPT, "empty.toml": ""}.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "script.py", cluster.address]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == ["20.0", "30.0"]
    for study in ("here", "there"):
        with (tmp_path / study / "summary.csv").open(encoding="utf-8-sig") as summary:
            assert [float(row["final"]) for row in csv.DictReader(summary)] == [10, 20]
