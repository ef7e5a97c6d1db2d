"""Cross-compile exported policies for a Cortex-M4, and print their flash and RAM.

Usage: python benchmarks/cortex.py    It needs arm-none-eabi-gcc, with newlib.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import fedrac
from fedrac.models.export.c_header import export_c

POLICIES = {
    "Pendulum": ("Pendulum-v1", {}),
    "Pendulum, with tanh": ("Pendulum-v1", {"ppo.activation": "tanh"}),
    "Pendulum, with 64 units of memory": ("Pendulum-v1", {"network.memory": 64}),
    "Half Cheetah": ("HalfCheetah-v5", {}),
    "Half Cheetah, with 64": ("HalfCheetah-v5", {"network.memory": 64}),
}
COMPILE = [
    *("arm-none-eabi-gcc", "-std=c99", "-Os", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"),
    *("-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-fstack-usage"),
]
LINK = ["-nostartfiles", "-Wl,--entry=step,--gc-sections", "--specs=nano.specs", "-lm"]
PROGRAM = """#include "policy.h"
static policy_state state;
int step(const float *observation, float *action)
{ return policy_act(&state, observation, action); }
"""


def sizes(folder):
    """The bytes of flash, of static RAM, and of all the header's stack frames together."""
    (folder / "step.c").write_text(PROGRAM)
    subprocess.run([*COMPILE, "-c", "step.c"], cwd=folder, check=True)
    subprocess.run([*COMPILE, "step.o", *LINK, "-o", "step.elf"], cwd=folder, check=True)
    listed = subprocess.check_output(["arm-none-eabi-size", "step.elf"], cwd=folder, text=True)
    text, data, zeroed = map(int, listed.splitlines()[1].split()[:3])
    frames = (folder / "step.su").read_text().splitlines()
    return text + data, data + zeroed, sum(int(line.split("\t")[1]) for line in frames)


if __name__ == "__main__":
    print("| Policy | Flash | Static RAM | Stack |\n| --- | --- | --- | --- |")
    for name, (env, settings) in POLICIES.items():
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            quick = settings | {"evaluation.every": 0}
            run = fedrac.train(env, folder / "run", rounds=1, settings=quick, progress=False)
            export_c(run.policy, folder / "policy.h")
            print("|", name, "|", " | ".join(f"{size:,} B" for size in sizes(folder)), "|")
