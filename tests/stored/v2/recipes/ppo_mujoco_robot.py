"""PPO on an MJCF robot of your own, from a batch of simulations to an ONNX file.

An arm carries a load to a target. Each episode draws new masses, which only the critic is told.
The policy has to cope without them, as it will on the real arm.

python recipes/ppo_mujoco_robot.py
python recipes/ppo_mujoco_robot.py --num-envs 256 --env-kwargs mjcf=my_arm.xml
"""

from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

import tdrl
from tdrl.algorithms import PPOConfig
from tdrl.cli import launch
from tdrl.results.exporting import export_policy

ARM = """
<mujoco>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="1" armature="0.02"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.3" mass="0.5" contype="0"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <body>
      <joint name="shoulder"/> <geom/>
      <body pos="0 0 -0.3">
        <joint name="elbow"/> <geom/>
        <body name="hand" pos="0 0 -0.3"> <geom fromto="0 0 0 0 0 -0.01" mass="1"/> </body>
      </body>
    </body>
  </worldbody>
  <actuator> <motor joint="shoulder" gear="6"/> <motor joint="elbow" gear="3"/> </actuator>
</mujoco>
"""
SETTINGS: dict[str, Any] = {
    "privileged": ("masses",),
    "num_envs": 64,
    "steps_per_batch": 32,
    "max_episode_steps": 50,
    "steps": 200_000,
    "eval_every": 20_000,
    "video": False,
}


class Robot(EnvBase):
    """`count` simulations of a model with a body "hand", which MuJoCo steps in one call.

    tdrl adds the time limit, and resets only the envs whose episodes have ended.
    """

    def __init__(self, count: int = 64, mjcf: str | None = None, substeps: int = 4) -> None:
        super().__init__(batch_size=[count])
        load = mujoco.MjModel.from_xml_path if mjcf else mujoco.MjModel.from_xml_string
        self.model, self.substeps = load(mjcf or ARM), substeps
        self.sims = Batch(self.model, count, nthread=torch.get_num_threads())
        self.masses = self.sims.expand("body_mass")  # these now have a row for each env
        self.inertias = self.sims.expand("body_inertia")
        self.hand, self.target = self.sims.body("hand").xpos, np.zeros((count, 3))

        shapes = {key: Unbounded(value.shape) for key, value in self.observe().items()}
        self.observation_spec = Composite(shapes, shape=[count])
        low, high = torch.tensor(self.model.actuator_ctrlrange).float().T
        self.action_spec = Bounded(low, high, (self.model.nu,)).expand(count, self.model.nu)
        self.reward_spec = Unbounded((count, 1))

    def observe(self) -> TensorDictBase:
        """Return what the real robot can measure, and beside it what only a simulator knows."""
        measured = np.hstack([self.sims.qpos, self.sims.qvel, self.target - self.hand])
        entries = {"observation": measured, "masses": self.masses[:, 1:]}
        return TensorDict({k: torch.tensor(v).float() for k, v in entries.items()}, self.batch_size)

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        ids = np.arange(len(self.target)) if chosen is None else np.flatnonzero(chosen)
        scale = 4 ** self.random.uniform(-1, 1, (len(ids), self.model.nbody))
        self.masses[ids] = self.model.body_mass * scale
        self.inertias[ids] = self.model.body_inertia * scale[..., None]
        self.sims.set_const(ids)
        self.sims.reset(ids)
        self.target[ids] = self.random.uniform([0.2, 0, -0.3], [0.5, 0, 0.1], (len(ids), 3))
        return self.observe()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.sims.ctrl = tensordict["action"].numpy()
        self.sims.step(nstep=self.substeps, stage=mujoco.mjtStage.mjSTAGE_POS.value)
        distance = np.linalg.norm(self.target - self.hand, axis=1, keepdims=True)
        never = torch.zeros(distance.shape, dtype=torch.bool)
        outcome = {"reward": torch.tensor(-distance).float(), "done": never, "terminated": never}
        return self.observe().update(outcome | {"is_success": torch.tensor(distance < 0.1)})

    def _set_seed(self, seed: int | None) -> None:
        self.random = np.random.default_rng(seed)


def main(config: PPOConfig) -> None:
    if config.env not in (None, "object:Robot"):
        raise tdrl.TdrlError("This recipe brings its env. Give a model as --env-kwargs mjcf=FILE.")
    run = tdrl.train(config, env=Robot, env_kwargs={"count": config.num_envs} | config.env_kwargs)
    interface = export_policy(run.policy(), run.path / "policy.onnx")
    print(f"{run.path / 'policy.onnx'} takes {interface['inputs']}.")


if __name__ == "__main__":
    launch(PPOConfig, main, **SETTINGS)
