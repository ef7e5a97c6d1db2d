"""Simulated patients with type 1 diabetes, and basal-bolus dosing. This is no medical advice.

The model is that of Dalla Man and others (2007). The patients, the sensor's errors, the meals and
the dosing rule are those of simglucose (Xie, 2018), whose tables this file reads:

    pip install --no-deps simglucose==0.2.11
    python examples/patients/patients.py     # writes fleet.csv
"""

import csv
import math
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from scipy.interpolate import CubicSpline

STEP_MINUTES = 5
STEPS = 288
LOW = 70  # mg/dL
SEVERELY_LOW = 54
LETHAL = 10, 600
RISK_AFTER_DEATH = 100
EATEN_IN_A_MINUTE = 5  # g
PICOMOLES = 6000  # in a unit of insulin
# A meal's chance; its earliest, usual and latest hour, with a deviation; its grams, with theirs
MEALS = [
    (0.95, 5, 7, 9, 1, 45, 10),
    (0.3, 9, 9.5, 10, 0.5, 10, 5),
    (0.95, 10, 12, 14, 1, 70, 10),
    (0.3, 14, 15, 16, 0.5, 10, 5),
    (0.95, 16, 18, 20, 1, 80, 10),
    (0.3, 20, 21.5, 23, 0.5, 10, 5),
]


class Patient(gym.Env):
    """One day. It sees the sensor's glucose and the grams just eaten, and sets the pump's rate.

    No seed brings a day back. The other arguments are only for the controller and the context.
    """

    observation_space = gym.spaces.Box(0, np.inf, (2,))
    action_space = gym.spaces.Box(0, 30, (1,))  # units a minute

    def __init__(self, patient="adult#001", **dosing):
        self.body = Body(patient)
        self.luck = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self.body.reset()
        self.meals = drawn_meals(self.luck)
        self.errors = drawn_sensor_errors(self.luck)
        self.age = 0
        self.was_low = False
        return self._observe(0.0), {}

    def step(self, action):
        minutes = range(STEP_MINUTES * self.age, STEP_MINUTES * (self.age + 1))
        meals = [self.meals.get(minute, 0) for minute in minutes]
        for meal in meals:
            self.body.live_a_minute(meal, float(action[0]))
        self.age += 1
        glucose = self.body.glucose
        self.was_low |= glucose < SEVERELY_LOW
        is_lethal = not LETHAL[0] <= glucose <= LETHAL[1]
        risk = RISK_AFTER_DEATH * (STEPS - self.age + 1) if is_lethal else risk_index(glucose)
        near_miss = max(LOW - glucose, 0) / (LOW - SEVERELY_LOW) / 12  # an hour at 54 costs 1
        info = {"tally": {"low": self.was_low, "lethal": is_lethal}, "cost": {"low": near_miss}}
        return self._observe(sum(meals)), -risk / STEPS, is_lethal, self.age == STEPS, info

    def _observe(self, grams):
        sensed = min(max(self.body.glucose + self.errors[self.age], 39), 600)
        return np.array([sensed, grams], np.float32)


def basal_bolus(basal, carbohydrate_ratio, correction_factor):
    def act(observation):
        glucose, grams = observation
        if not grams:
            return [basal]
        correction = (glucose - 140) / correction_factor if glucose > 150 else 0
        return [basal + (grams / carbohydrate_ratio + correction) / STEP_MINUTES]

    return act


def between_meals():
    """The guard: the policy may change only a meal's dose."""
    return lambda observation: not observation[1]


def risk_index(glucose):
    """Kovatchev's: 0 at 112 mg/dL, and 100 at 20 and at 600."""
    return 10 * (1.509 * (math.log(glucose) ** 1.084 - 5.381)) ** 2


def drawn_meals(luck):
    """Return a day's grams of carbohydrate, by the minute."""
    meals = {}
    for chance, earliest, usual, latest, lateness, grams, spread in MEALS:
        hour = -1
        while not earliest <= hour <= latest:
            hour = luck.normal(usual, lateness)
        if luck.random() < chance:
            meals[round(60 * hour)] = max(0, round(luck.normal(grams, spread)))
    return meals


def drawn_sensor_errors(luck):
    """Return each step's error. They are correlated and skewed, as Breton and Kovatchev found."""
    drifts = [luck.normal()]
    for shock in luck.normal(size=STEPS // 3):
        drifts.append(0.7 * (drifts[-1] + shock))
    every_third = -5.47 + 15.9574 * np.sinh((np.array(drifts) + 0.5444) / 1.6898)
    return CubicSpline(range(0, STEPS + 1, 3), every_third)(range(STEPS + 1)).tolist()


class Body:
    """Glucose in mg/kg, insulin in pmol/kg, and food in mg. Euler's steps are a minute long."""

    def __init__(self, patient):
        row = table("vpatient_params.csv")[patient]
        self.constants = SimpleNamespace(**row)
        self.first_state = [value for name, value in row.items() if name.startswith("x0_")]

    def reset(self):
        self.gut = self.first_state[:3]
        self.sugar = [*self.first_state[3:5], self.first_state[12]]
        self.insulin = self.first_state[5:12]
        self.on_the_plate = 0.0
        self.meal_size = 0.0
        self.is_eating = False

    @property
    def glucose(self):
        """Under the skin, in mg/dL."""
        return self.sugar[2] / self.constants.Vg

    def live_a_minute(self, served, units):
        self.on_the_plate += served
        eaten = min(EATEN_IN_A_MINUTE, self.on_the_plate)
        self.on_the_plate -= eaten
        if eaten and not self.is_eating:
            self.meal_size = self.gut[0] + self.gut[1]
        self.is_eating = eaten > 0
        self.meal_size += 1000 * eaten
        self._metabolise(self._digest(1000 * eaten))
        self._absorb(PICOMOLES * units / self.constants.BW)

    def _digest(self, eaten):
        """Return the glucose that reaches the blood."""
        c = self.constants
        solid, liquid, intestine = self.gut
        emptying = c.kmax
        if self.meal_size:
            left = (solid + liquid) / self.meal_size
            slowing = math.tanh(2.5 * (left - c.b) / (1 - c.b)) - math.tanh(
                2.5 * (left - c.d) / c.d
            )
            emptying += (c.kmax - c.kmin) / 2 * slowing
        absorbed = intestine * -math.expm1(-c.kabs)  # exactly, as some rates are over 1
        self.gut = [
            solid + eaten - c.kmax * solid,
            liquid + c.kmax * solid - emptying * liquid,
            intestine + emptying * liquid - absorbed,
        ]
        return c.f * absorbed / c.BW

    def _metabolise(self, appeared):
        c = self.constants
        plasma, tissue, skin = self.sugar
        _, on_use, _, on_liver, *_ = self.insulin
        produced = max(0, c.kp1 - c.kp2 * plasma - c.kp3 * on_liver)
        excreted = c.ke1 * max(0, plasma - c.ke2)
        used = (c.Vm0 + c.Vmx * on_use) * tissue / (c.Km0 + tissue)
        to_tissue = c.k1 * plasma - c.k2 * tissue
        self.sugar = [
            max(0, plasma + produced + appeared - c.Fsnc - excreted - to_tissue),
            max(0, tissue + to_tissue - used),
            skin + c.ksc * (plasma - skin),
        ]

    def _absorb(self, infused):
        c = self.constants
        plasma, on_use, delayed, on_liver, liver, depot, monomers = self.insulin
        level = plasma / c.Vi
        arriving = c.m1 * liver + c.ka1 * depot + c.ka2 * monomers
        self.insulin = [
            (plasma + arriving) / (1 + c.m2 + c.m4),  # these two are quick, and so are implicit
            on_use + c.p2u * (level - c.Ib - on_use),
            delayed + c.ki * (level - delayed),
            on_liver + c.ki * (delayed - on_liver),
            (liver + c.m2 * plasma) / (1 + c.m1 + c.m30),
            depot + infused - (c.ka1 + c.kd) * depot,
            monomers + c.kd * depot - c.ka2 * monomers,
        ]


@cache
def table(name):
    """Return the rows of one of simglucose's tables, by the patient."""
    with distribution("simglucose").locate_file(f"simglucose/params/{name}").open() as file:
        rows = {row.pop("Name"): row for row in csv.DictReader(file)}
    return {patient: {k: float(x) for k, x in row.items()} for patient, row in rows.items()}


def write_fleet(path):
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["patient", "basal", "carbohydrate_ratio", "correction_factor"])
        for patient, body in table("vpatient_params.csv").items():
            dosing = table("Quest.csv")[patient]
            basal = body["u2ss"] * body["BW"] / PICOMOLES
            rows.writerow([patient, basal, dosing["CR"], dosing["CF"]])


if __name__ == "__main__":
    write_fleet(Path(__file__).with_name("fleet.csv"))
