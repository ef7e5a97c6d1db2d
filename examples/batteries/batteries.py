"""Buildings with a battery, from building-energy-storage-simulation, and the rule to beat."""

import numpy as np
from building_energy_storage_simulation import BuildingSimulation, Environment

HOURS = 168
FORECAST = 8  # hours


def building(capacity=100.0, power=20.0):
    simulation = BuildingSimulation(
        battery_capacity=capacity, max_battery_charge_per_timestep=power
    )
    return Environment(simulation, HOURS, FORECAST, randomize_start_time_step=True)


def rule(power=20.0):
    """Charge while the price is below the forecast's mean. Else cover the load, or store sun."""

    def act(observation):
        stored, (load, solar, price) = observation[0], observation[1:].reshape(3, FORECAST)
        if price[0] < price.mean():
            return np.array([1.0])
        return np.array([-min(load[0] - solar[0], stored) / power])

    return act
