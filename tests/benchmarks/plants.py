"""Control tasks on four time scales, each with a tuned classical controller.

Rewards are costs, and each plant truncates its own episodes. `Plant.controller()` returns a
function from observations to actions for one episode. Its gains are the best of a grid, on other
seeds than those of `controller_return`.
"""

from collections import deque

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Plant(gymnasium.Env):
    num_costs = 0
    length = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.start(self.np_random)
        return np.float32(self.observe()), {}

    def step(self, action):
        self.time += 1
        low, high = float(self.action_space.low[0]), float(self.action_space.high[0])
        cost = self.advance(min(max(float(action[0]), low), high), self.np_random)
        return np.float32(self.observe()), -cost, False, self.time >= self.length, {}


class Oven(Plant):
    """A slow plant: a lagging heater behind a dead time, a noisy sensor and an unknown load."""

    observation_space, action_space, length = Box(-np.inf, np.inf, (6,)), Box(0, 100, (1,)), 600

    def start(self, random):
        self.level, self.load = random.uniform(60, 120), random.uniform(-15, 15)
        self.power = self.heat = min(max((self.level - 20 - self.load) / 2, 0), 100)
        self.delayed = deque([self.power] * 8)
        self.target = self.level + random.uniform(-20, 20)
        self.measured, self.filtered, self.integral = self.level, self.level, 0.0

    def observe(self):
        error, trend = self.target - self.measured, self.measured - self.filtered
        return self.measured, self.target, error, trend, self.integral, self.power

    def advance(self, power, random):
        self.power = power
        self.delayed.append(power)
        self.heat += (self.delayed.popleft() - self.heat) / 10
        self.level += (20 + self.load + 2 * self.heat - self.level) / 100
        cost = abs(self.target - self.level)
        if self.time % 200 == 0:
            self.target = min(max(self.target + random.uniform(-20, 20), 50), 150)
        if self.time % 200 == 100:
            self.load = random.uniform(-15, 15)
        self.measured = self.level + random.normal(0, 0.3)
        self.filtered += (self.measured - self.filtered) / 5
        self.integral = 0.98 * self.integral + self.target - self.measured
        return cost

    @staticmethod
    def controller(p=4.5, i=0.07, d=8):
        """A PID that starts from the heater's power, and does not wind up."""
        base = None

        def act(observation):
            nonlocal base
            _, _, error, trend, _, last = observation
            base = float(last) if base is None else base
            power = base + p * error - d * trend
            base += i * error * (0 < power < 100)
            return np.float32([np.clip(power, 0, 100)])

        return act


class BareOven(Oven):
    """The oven with nothing observed but the measurement and the target."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def observe(self):
        return self.measured, self.target


class Inventory(Plant):
    """A month of daily orders that take three days. Stock costs 1 a day, and a backlog 9."""

    observation_space, action_space, length = Box(-np.inf, np.inf, (4,)), Box(0, 50, (1,)), 30

    def start(self, random):
        self.rate = random.uniform(10, 30)
        self.stock, self.ordered = 1.5 * self.rate, deque([self.rate] * 2)

    def observe(self):
        return self.rate, self.stock, *self.ordered

    def advance(self, order, random):
        self.ordered.append(order)
        self.stock += self.ordered.popleft() - random.poisson(self.rate)
        return max(self.stock, -9 * self.stock)

    @staticmethod
    def controller(safety=2.25):
        """Orders up to a base stock, which is the best policy for a backlog."""

        def act(observation):
            rate, *on_hand_and_ordered = observation
            return np.float32([3 * rate + safety * rate**0.5 - sum(on_hand_and_ordered)])

        return act


class Motor(Plant):
    """A quick plant: a DC motor follows steps of speed against friction and a changing load."""

    observation_space, action_space, length = Box(-np.inf, np.inf, (5,)), Box(-24, 24, (1,)), 200

    def start(self, random):
        self.speed = self.current = self.integral = 0.0
        self.target, self.load = random.uniform(-150, 150), random.uniform(-2, 2)

    def observe(self):
        return self.speed, self.target, self.target - self.speed, self.current, self.integral

    def advance(self, voltage, random):
        self.current += (voltage - 0.1 * self.speed - self.current) / 2
        self.speed += 1.5 * (self.current - self.load - 0.5 * np.tanh(self.speed / 5))
        cost = abs(self.target - self.speed) + 0.02 * self.current**2
        if self.time % 40 == 0:
            self.target = random.uniform(-150, 150)
        if self.time % 40 == 20:
            self.load = random.uniform(-2, 2)
        self.integral = 0.9 * self.integral + self.target - self.speed
        return cost

    @staticmethod
    def controller(p=1.7, i=0.8, damping=1.0):
        """A PI speed loop around a current loop, which cancels the motor's own voltage."""
        base = 0.0

        def act(observation):
            nonlocal base
            speed, _, error, current, _ = observation
            voltage = 0.1 * speed + base + p * error - damping * current
            base += i * np.clip(error, -5, 5) * (abs(voltage) < 24)
            return np.float32([voltage])

        return act


class Crane(Plant):
    """A swinging plant: a trolley moves a load on a rope of 2 m to a target, in steps of 50 ms."""

    observation_space, action_space, length = Box(-np.inf, np.inf, (4,)), Box(-2, 2, (1,)), 400

    def start(self, random):
        self.offset, self.speed = random.uniform(-4, 4), 0.0
        self.angle, self.turning = random.uniform(-0.2, 0.2), 0.0

    def observe(self):
        return self.offset, self.speed, self.angle, self.turning

    def advance(self, acceleration, random):
        pull = 9.81 * np.sin(self.angle) + acceleration * np.cos(self.angle)
        self.turning += 0.05 * (random.normal(0, 0.2) - pull / 2)
        self.speed += 0.05 * (acceleration - 0.2 * self.speed)
        self.angle += 0.05 * self.turning
        self.offset += 0.05 * self.speed
        cost = abs(self.offset + 2 * np.sin(self.angle)) + 2 * abs(self.angle)
        if self.time == 200:
            self.offset += random.uniform(-4, 4)
        return cost + 0.05 * acceleration**2

    @staticmethod
    def controller(position=3.5, speed=4.5, angle=16, turning=0):
        """State feedback."""
        gains = np.float32([-position, -speed, angle, turning])
        return lambda observation: (gains @ observation)[None]


def controller_return(plant, seeds=range(1000, 1040), **gains):
    """Return the controller's mean return."""
    env, total = plant(), 0.0
    for seed in seeds:
        (observation, _), act, done = env.reset(seed=seed), plant.controller(**gains), False
        while not done:
            observation, reward, _, done, _ = env.step(act(observation))
            total += reward
    return total / len(seeds)
