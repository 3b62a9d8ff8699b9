"""PettingZoo's parallel envs. Only the user's own factory imports PettingZoo."""

from dataclasses import replace
from typing import Any

import numpy as np

from tdrl.envs.engine.info import lookup
from tdrl.envs.simulators.adapters import Simulator
from tdrl.envs.specs.reading import gymnasium_spaces
from tdrl.errors import EnvError
from tdrl.spaces import Spaces


class ParallelSimulator(Simulator):
    """A PettingZoo parallel env, whose episode lasts until no agent is left.

    An agent that has left keeps its last observation.
    """

    may_hide_masks = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if hasattr(env, "agent_iter"):
            raise EnvError("This PettingZoo env takes turns. Use its parallel_env in its place.")
        agents = tuple(env.possible_agents)
        own = [gymnasium_spaces(env.observation_space(a), env.action_space(a)) for a in agents]
        for agent, spaces in zip(agents, own, strict=True):
            if spaces.action != own[0].action:
                raise EnvError(
                    f"{agents[0]} and {agent} have different action spaces. Pad them to the same "
                    "one, as SuperSuit's pad_action_space_v0 does."
                )
            if spaces.images:
                raise EnvError("Several agents cannot observe images; give them vectors.")
        features = [
            replace(feature, path=(agent, *feature.path))
            for agent, spaces in zip(agents, own, strict=True)
            for feature in spaces.features
        ]
        self.spaces = Spaces(tuple(features), own[0].action, agents=agents)
        self.frames_per_second = getattr(env, "metadata", {}).get("render_fps") or 10

    def reset(self, seed: int) -> Any:
        observations, self.info = self.env.reset(seed=seed)
        self._latest = dict(observations)
        self._terminated: set[Any] = set()
        return self._latest

    def step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        """Take a dict of actions. Return observations, rewards of shape [agents], and the flags."""
        acting = {agent: action[agent] for agent in self.env.agents}
        observations, rewards, terminations, _, self.info = self.env.step(acting)
        self._latest |= observations
        self._terminated |= {agent for agent, ended in terminations.items() if ended}
        self._terminated -= set(self.env.agents)
        reward = np.array([float(rewards.get(agent, 0)) for agent in self.spaces.agents])
        over, by_task = not self.env.agents, self._terminated >= acting.keys()
        return self._latest, reward, over and by_task, over and not by_task

    def read_info(self, key: str) -> np.ndarray | None:
        """Return one number for each agent that has the key in its `info`, or None."""
        found = (lookup(own, key) for own in (self.info or {}).values())
        means = [values.mean() for values in found if values is not None]
        return np.array(means) if means else None

    def agent_flags(self) -> dict[str, np.ndarray]:
        groups = {"alive": self.env.agents, "agent_terminated": self._terminated}
        agents = self.spaces.agents
        return {key: np.array([[a in group] for a in agents]) for key, group in groups.items()}

    def render(self) -> np.ndarray | None:
        return self.env.render() if getattr(self.env, "render_mode", "") == "rgb_array" else None
