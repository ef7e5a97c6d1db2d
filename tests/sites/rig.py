"""A machine with one serial port, which writes down all that is done to it.

Files in the working directory make it misbehave.
"""

import ctypes
import fcntl
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Rig(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, name="rig"):
        self.name, self.port = name, Path(f"{name}.port").open("w")  # noqa: SIM115
        try:
            fcntl.flock(self.port, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.note("busy")
            raise OSError("port busy") from None
        self.note("open")
        self.actions = []

    def reset(self, seed=None, options=None):
        self.age = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.actions.append(float(action[0]))
        if (fault := Path(f"{self.name}.fault")).exists():
            self.misbehave(fault.read_text())
        self.age += 1
        seen = np.array([self.age / 50, action[0]], np.float32)
        return seen, -(float(action[0] - 0.5) ** 2), False, self.age == 50, {"tally": {"jams": 3}}

    def misbehave(self, fault):
        self.note(fault)
        if fault == "stuck in a library":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.CDLL(None).sleep(1000)
        if fault == "raising":
            raise OSError("no reply")
        time.sleep({"slow": 0.05, "hung": 1000}[fault])
        self.note("stepped")

    def on_pause(self):
        self.note("pause")

    def on_resume(self):
        self.note("resume")

    def close(self):
        if Path(f"{self.name}.parking").exists():
            self.note("parking")
            while Path(f"{self.name}.parking").exists():
                time.sleep(0.02)
        if len(self.actions) >= 128:
            self.note(f"spread {np.std(self.actions):.3f}")
        is_main = threading.current_thread() is threading.main_thread()
        self.note("close" if is_main else "close from another thread")
        self.port.close()

    def note(self, event):
        with Path(f"{self.name}.events").open("a") as events:
            print(event, file=events)
