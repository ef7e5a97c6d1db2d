"""The driving task as a Gymnasium environment, with the other cars' starts and routes."""

import functools
import math
import random
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Box
from pydantic import BaseModel, Field, ValidationError

from fedrac.core.errors import BadInput
from fedrac.envs.driving import simulator
from fedrac.envs.driving.network import RoadNetwork, load_network

CARS = {"weak": (1.0, 1.5), "strong": (3.0, 4.5)}  # acceleration and braking, in m/s²

Speed = Annotated[float, Field(ge=1, le=70, strict=True)]
Rate = Annotated[float, Field(ge=0.1, le=9, strict=True)]  # SUMO's emergency stop is 9 m/s²


STEP_SECONDS = 0.5
SIGHT = 100.0  # metres; a car further off reads as one this far away, at the learner's speed
MIN_GAP = 2.5  # as in cars.add.xml; SUMO takes it off the gaps that it reports
LEARNER = "learner"

# SUMO's speed modes: every check on, or none, not even the right of way inside a junction.
GUARDED = 0b011111
UNGUARDED = 0b100000

SUMO_OPTIONS = {
    "--additional-files": str(Path(__file__).with_name("cars.add.xml")),
    "--step-length": str(STEP_SECONDS),
    "--insertion-checks": "none",  # the starting places are apart, and nobody may start late
    "--time-to-teleport": "-1",
    "--ignore-junction-blocker": "5",  # seconds; else gridlock, with no teleports to clear it
    "--collision.action": "warn",  # leaves the cars on the road
    "--collision.mingap-factor": "0",  # a collision is contact, not tailgating
    "--xml-validation": "never",
    "--xml-validation.net": "never",
    "--no-warnings": "true",
    "--no-step-log": "true",
}

METRES_PER_CAR = 20.0  # of road, at the start


class Settings(BaseModel, frozen=True):
    """The arguments of the driving environment, with their limits."""

    car: Literal["weak", "strong"]
    acceleration: Rate | None
    braking: Rate | None
    target_speed: Speed
    top_speed: Speed
    other_cars: Annotated[int, Field(ge=0, le=1000)]
    side: Literal["left", "right"]
    safeguards: bool
    episode_steps: Annotated[int, Field(ge=1, le=10_000)]
    render_mode: Literal["rgb_array"] | None

    @property
    def rates(self) -> tuple[float, float]:
        """Return the learning car's acceleration and braking: its kind's, unless given."""
        acceleration, braking = CARS[self.car]
        return self.acceleration or acceleration, self.braking or braking


def checked(**given: object) -> Settings:
    """Return the `given` arguments as Settings, or raise BadInput."""
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        rule = problem["msg"].replace("Input", "it", 1)
        raise BadInput(f"Driving's {problem['loc'][0]} is {problem['input']!r}: {rule}.") from None
    if settings.target_speed > settings.top_speed:
        raise BadInput(
            f"Driving's target_speed ({settings.target_speed:g} m/s) is out of reach: "
            f"lower it, or raise top_speed ({settings.top_speed:g} m/s)."
        )
    return settings


class Driving(gymnasium.Env[np.ndarray, np.ndarray]):
    """Hold a target speed through the traffic of a street map. Units are metres and seconds.

    The observation is the car's speed, the relative speed and gap of the car ahead, the same of
    the car behind, and the allowed speed. The action runs from full brake (-1) to full throttle
    (1). The reward is 1 at the target speed, and falls to 0 at a standstill and at twice the
    target. A collision of the learning car ends the episode.

    Args:
        map: An OpenStreetMap export (.osm, .osm.gz) or a SUMO network (.net.xml).
        car: "weak" (+1 / -1.5 m/s²) or "strong" (+3 / -4.5 m/s²).
        acceleration, braking: Replace that kind of car's own rates.
        target_speed: The speed that earns the most.
        top_speed: No car goes faster.
        other_cars: How many cars the Intelligent Driver Model drives.
        side: The side of the road, "left" or "right". A SUMO network keeps its own.
        safeguards: Whether SUMO overrules the action to keep a safe distance, the speed limit
            and the right of way.
        episode_steps: The time limit, in steps of half a second.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "one_per_process": True}  # noqa: RUF012

    def __init__(
        self,
        map: str | Path,
        car: str = "weak",
        *,
        acceleration: float | None = None,
        braking: float | None = None,
        target_speed: float = 10.0,
        top_speed: float = 13.89,
        other_cars: int = 20,
        side: str = "left",
        safeguards: bool = True,
        episode_steps: int = 256,
        render_mode: str | None = None,
    ) -> None:
        self._settings = settings = checked(
            car=car,
            acceleration=acceleration,
            braking=braking,
            target_speed=target_speed,
            top_speed=top_speed,
            other_cars=other_cars,
            side=side,
            safeguards=safeguards,
            episode_steps=episode_steps,
            render_mode=render_mode,
        )
        if not isinstance(map, str | Path):
            raise BadInput(f"Driving's map is {map!r}: it should be the path of a map file.")
        self._sumo = simulator.libsumo()
        self._network = load_network(Path(map), settings.side)
        places = len(starting_places(self._network))
        if places <= settings.other_cars:
            raise BadInput(
                f"{map}: the map is too small for {settings.other_cars + 1} cars. Its connected "
                f"roads hold {places}, at {METRES_PER_CAR:g} m each. "
                "Use a larger area, or lower other_cars."
            )

        self.render_mode = render_mode
        self.action_space = Box(-1.0, 1.0, (1,), np.float32)
        # The same for any settings, so that clients with different ones can share a policy.
        low = [0, -100, 0, -100, 0, 0]
        high = [100, 100, SIGHT, 100, SIGHT, 100]
        self.observation_space = Box(np.array(low, np.float32), np.array(high, np.float32))
        self._acceleration, self._braking = settings.rates
        self._speed = 0.0
        self._steps = 0
        self._ended = True

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        episode_seed = int(self.np_random.integers(2**31))
        sumo_options = SUMO_OPTIONS | {
            "--net-file": str(self._network.file),
            "--seed": str(episode_seed),
            # A car that ignores the right of way can be hit from the side too.
            "--collision.check-junctions": str(not self._settings.safeguards).lower(),
        }
        simulator.load(self, [word for option in sumo_options.items() for word in option])
        self._add_cars(episode_seed)
        self._sumo.simulation.step()  # puts them on the road, standing
        self._steps = 0
        self._ended = False
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._check_simulation_is_ours()
        if self._ended:
            raise ResetNeeded("The episode has ended. Call reset() first.")
        settings = self._settings
        simulation = self._sumo.simulation
        self._sumo.vehicle.setSpeed(LEARNER, self._wanted_speed(np.asarray(action).item()))
        simulation.step()
        self._steps += 1

        observation = self._observe()
        reward = max(0.0, 1 - abs(self._speed - settings.target_speed) / settings.target_speed)
        crashed = LEARNER in simulation.getCollidingVehiclesIDList()
        out_of_time = self._steps >= settings.episode_steps
        self._ended = crashed or out_of_time
        info = {"tally": {"collisions": int(crashed)}} if self._ended else {}
        return observation, reward, crashed, out_of_time, info

    def render(self) -> Any:
        """Return the streets round the learning car, from above, as an RGB array."""
        if self.render_mode is None:
            return None
        from fedrac.envs.driving.pictures import Car, draw_frame

        self._check_simulation_is_ours()
        vehicle = self._sumo.vehicle
        cars = {n: Car(vehicle.getPosition(n), vehicle.getAngle(n)) for n in vehicle.getIDList()}
        caption = f"{self._steps * STEP_SECONDS:.1f} s    {self._speed:.1f} m/s"
        return draw_frame(self._network, cars.pop(LEARNER), list(cars.values()), caption)

    def close(self) -> None:
        simulator.release(self)

    def _add_cars(self, seed: int) -> None:
        sumo = self._sumo
        settings = self._settings
        sumo.vehicletype.setAccel(LEARNER, self._acceleration)
        sumo.vehicletype.setDecel(LEARNER, self._braking)
        for kind in (LEARNER, "traffic"):
            sumo.vehicletype.setMaxSpeed(kind, settings.top_speed)

        # Further than any car can get, with room to look ahead: no route runs out.
        metres = settings.top_speed * settings.episode_steps * STEP_SECONDS + 2 * SIGHT
        trips = draw_trips(self._network, settings.other_cars + 1, metres, seed)
        for number, (route, start) in enumerate(trips):
            name, kind = (str(number), "traffic") if number else (LEARNER, LEARNER)
            sumo.route.add(name, route)
            sumo.vehicle.add(name, name, kind, departLane="best", departPos=str(start))
        sumo.vehicle.setSpeedMode(LEARNER, GUARDED if settings.safeguards else UNGUARDED)

    def _wanted_speed(self, action: float) -> float:
        if math.isnan(action):
            raise ValueError("The action is NaN.")
        pedal = min(max(action, -1.0), 1.0)
        change = pedal * (self._acceleration if pedal > 0 else self._braking) * STEP_SECONDS
        # Never below 0: a negative speed would hand the car back to SUMO's own driver.
        return min(max(self._speed + change, 0.0), self._settings.top_speed)

    def _observe(self) -> np.ndarray:
        vehicle = self._sumo.vehicle
        self._speed = vehicle.getSpeed(LEARNER)
        ahead = self._relative(vehicle.getLeader(LEARNER, SIGHT))
        behind = self._relative(vehicle.getFollower(LEARNER, SIGHT))
        allowed = vehicle.getAllowedSpeed(LEARNER)
        return np.array((self._speed, *ahead, *behind, allowed), np.float32)

    def _relative(self, neighbour: tuple[str, float] | None) -> tuple[float, float]:
        """Return a neighbour's speed less the learning car's, and the gap between them."""
        name, gap = neighbour or ("", 0.0)
        if not name or gap + MIN_GAP > SIGHT:
            return 0.0, SIGHT
        return self._sumo.vehicle.getSpeed(name) - self._speed, max(gap + MIN_GAP, 0.0)

    def _check_simulation_is_ours(self) -> None:
        if not simulator.is_held_by(self):
            raise ResetNeeded(
                "Call reset() first. SUMO runs one simulation in a process, which belongs to the "
                "Driving that was reset last. To drive several at once, give each its own process."
            )


class Trip(NamedTuple):
    route: list[str]
    start: float  # metres along the route's first edge


@functools.lru_cache(maxsize=256)
def starting_places(network: RoadNetwork) -> list[tuple[str, float]]:
    """Edges and positions on them, far enough apart for a standing car each."""
    return [
        (edge, (place + 0.5) * METRES_PER_CAR)
        for edge, length in network.lengths.items()
        for place in range(int(length // METRES_PER_CAR))
    ]


def draw_trips(network: RoadNetwork, cars: int, metres: float, seed: int) -> list[Trip]:
    """Return a starting place for each car, and a random route of `metres` or more."""
    rng = random.Random(seed)  # for single draws, many times quicker than NumPy's
    return [
        Trip(_wander(network, edge, start + metres, rng), start)
        for edge, start in rng.sample(starting_places(network), cars)
    ]


def _wander(network: RoadNetwork, edge: str, metres: float, rng: random.Random) -> list[str]:
    route = [edge]
    covered = network.lengths[edge]
    while covered < metres:
        edge = rng.choice(network.turns[edge])
        route.append(edge)
        covered += network.lengths[edge]
    return route
