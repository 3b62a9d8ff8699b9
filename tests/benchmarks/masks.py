"""Learning runs for action masks, privileged critics and discrete SAC.

python -m tests.benchmarks.masks taxi 1 2 3
"""

import runpy
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime

import tdrl
from tdrl.results.evaluating import evaluate_run
from tdrl.results.exporting import export_policy

ROOT = Path(__file__).parents[2]


class Strict(gymnasium.Wrapper):
    """Taxi, which raises on an action that its mask forbids."""

    def __init__(self):
        super().__init__(gymnasium.make("Taxi-v4"))

    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action], "forbidden"
        return super().step(action)


class Boat(gymnasium.Env):
    """Is paid for its speed in a current, which each episode draws and no sensor shows.

    Its sails add up to 0.5, when they are set to a wind that changes at every step.
    """

    observation_space = gymnasium.spaces.Dict(
        sensors=gymnasium.spaces.Box(-1, 1, (3,)), current=gymnasium.spaces.Box(-3, 3, (1,))
    )
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.current = 0, self.np_random.uniform(-3, 3, 1)
        return self.observe(), {}

    def step(self, action):
        self.t, sailed = self.t + 1, float(action @ self.wind - action @ action / 2)
        return self.observe(), sailed + self.current[0], self.t == 20, False, {"sailed": sailed}

    def observe(self):
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.wind = np.array([np.cos(angle), np.sin(angle)])
        return {"sensors": np.append(self.wind, self.t / 20), "current": self.current}


def blind_boat():
    return gymnasium.wrappers.FilterObservation(Boat(), ["sensors"])


def train(algorithm, **settings):
    folder = tempfile.mkdtemp(prefix="tdrl-masks-")
    return tdrl.train(algorithm, run_dir=folder, checkpoint_every=0, **settings | {"video": False})


def first_step(run, level):
    return next((step for step, value in run.curve("eval/return") if value >= level), None)


def taxi(seed):
    """PPO's frames to a mean return of 7 in 100 episodes, and 100 episodes of the export.

    The run without masks is stopped where the one with masks has arrived.
    """
    settings = {"seed": seed, "steps": 500_000, "eval_every": 25_000, "eval_episodes": 100}
    settings["hidden"] = (64, 64)  # 500 one-hot inputs would call for 256, at 4 times the cost
    settings["callbacks"] = [lambda row: row.get("eval/return", 0) >= 7]
    masked = train("ppo", env=Strict, **settings)
    settings["callbacks"] += [lambda row: row["step"] >= masked.step]
    plain = train("ppo", env="Taxi-v4", action_masks=False, **settings)
    export_policy(masked.policy(), masked.path / "policy.onnx")
    session, env, total = onnxruntime.InferenceSession(masked.path / "policy.onnx"), Strict(), 0
    for episode in range(100):
        (state, info), ended = env.reset(seed=episode), ()
        while not any(ended):
            inputs = {"observation": [state], "action_mask": [np.float32(info["action_mask"])]}
            state, reward, *ended, info = env.step(session.run(None, inputs)[0][0])
            total += reward
    finals = {"last": (masked.eval_return, plain.eval_return), "export": total / 100}
    return {"masked": first_step(masked, 7), "plain": first_step(plain, 7), **finals}


def cartpole(seed):
    """Discrete SAC's last policy after 50,000 frames, on 100 new episodes."""
    run = train("sac", env="CartPole-v1", seed=seed, steps=50_000, eval_every=5_000)
    final = evaluate_run(run, episodes=100)["return"]
    return {"final": str(final), "curve": [round(value) for _, value in run.curve("eval/return")]}


def boat(seed):
    """PPO's speed by sail, with the current shown to the critic and to nobody."""
    settings = {"seed": seed, "steps": 16_384, "eval_every": 4_096, "info": "sailed"}
    runs = {"privileged": train("ppo", env=Boat, privileged="current", **settings)}
    runs["plain"] = train("ppo", env=blind_boat, **settings)
    curves = {name: run.curve("eval/info/sailed_mean") for name, run in runs.items()}
    return {name: [round(value, 2) for _, value in curve] for name, curve in curves.items()}


def arm(seed):
    """PPO on the robot of the MJCF recipe, with the masses shown to the critic and to nobody."""
    recipe = runpy.run_path(str(ROOT / "recipes" / "ppo_mujoco_robot.py"))
    settings = recipe["SETTINGS"] | {"env": recipe["Robot"], "seed": seed}
    settings |= {"steps": 100_000, "eval_every": 20_000, "eval_episodes": 64}
    runs = {"privileged": train("ppo", **settings)}
    runs["plain"] = train("ppo", **settings | {"privileged": ()})
    return {
        k: [round(value, 1) for _, value in run.curve("eval/return")] for k, run in runs.items()
    }


if __name__ == "__main__":
    for seed in sys.argv[2:]:
        result = {"taxi": taxi, "cartpole": cartpole, "boat": boat, "arm": arm}[sys.argv[1]]
        print("RESULT", sys.argv[1], seed, result(int(seed)), flush=True)
