"""The recorder's child process: a line of JSON asks for a video, and a line answers."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
import torch
from tensordict import TensorDict

from tdrl.config.record import read_config
from tdrl.config.trust import with_secrets
from tdrl.envs.batches.controlled import make_member
from tdrl.envs.batches.singles import SingleEnvs
from tdrl.envs.building.factory import make_simulator
from tdrl.envs.engine.episodes import Episodes
from tdrl.errors import TdrlError
from tdrl.modules import Policy, load_policy

_FRAMES_PER_SECOND = 20  # about; software rendering is slow, so frames are skipped


class Renderer:
    """Films the policy that a run has saved. Every video shows the episodes of `seed`."""

    def __init__(self, run_dir: Path, seed: int) -> None:
        config, self._run_dir, self._seed = read_config(run_dir), run_dir, seed
        name, spaces = config.get("eval_env") or config["env"], load_policy(run_dir).spaces
        if name.startswith("object:"):
            raise TdrlError("the renderer's process needs the env by name, as module:factory")
        kwargs = with_secrets({"env_kwargs": config.get("env_kwargs") or {}})["env_kwargs"]
        if '"object:' in json.dumps(kwargs):
            raise TdrlError("the renderer's process cannot get the objects among env_kwargs")
        self._simulator = simulator = make_simulator(name, seed, True, kwargs)
        spaces = replace(spaces, time_limit=simulator.time_limit)
        if (controller := config.get("controller")) and controller.startswith("object:"):
            raise TdrlError("the renderer's process needs the controller by name, as module:name")
        pixels = config.get("pixels", False)
        member = make_member(simulator, spaces.unstacked, controller, 0, pixels=pixels)
        batch = SingleEnvs([member], seed)
        limits = config["action_repeat"], config["max_episode_steps"], spaces.frame_stack
        past = config.get("history", 1), bool(spaces.past)
        self._episodes = Episodes(batch, *limits, config.get("reset_cost"), (), *past)
        self._decisions_per_second = simulator.frames_per_second / config["action_repeat"]
        self._stride = max(int(self._decisions_per_second / _FRAMES_PER_SECOND + 0.501), 1)

    def film(self, path: Path, episodes: int, seconds: float) -> None:
        """Write `episodes` episodes of at most `seconds` each to `path`, as MP4 or as GIF."""
        policy, rate = load_policy(self._run_dir), self._decisions_per_second / self._stride
        self._episodes.batch.seed(self._seed)
        frames = (frame for _ in range(episodes) for frame in self._episode(policy, seconds))
        options: dict[str, Any] = {"fps": rate, "macro_block_size": 2}
        options["output_params"] = ["-preset", "veryfast"]
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".gif":
            options = {"duration": 1000 / rate, "loop": 0}
        partial = path.with_name(f".partial{path.suffix}")
        try:
            with imageio.get_writer(partial, mode="I", **options) as writer:  # it encodes meanwhile
                for frame in frames:
                    writer.append_data(frame)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _episode(self, policy: Policy, seconds: float) -> Iterator[np.ndarray]:
        episodes, simulator = self._episodes, self._simulator
        episodes.reset()
        policy.reset()
        if not policy.spaces.images:
            _without_effects(simulator.env)
        for decision in range(max(round(seconds * self._decisions_per_second), 1)):
            if decision % self._stride == 0:
                frame = simulator.render()
                if frame is None:
                    raise TdrlError("the env renders nothing; a factory can take render_mode")
                yield frame
            entries = TensorDict({key: rows[0] for key, rows in episodes.entries.items()})
            if episodes.step(policy(entries)["action"].numpy()[None])[-1]:
                return


def _without_effects(env: Any) -> None:
    """Turn off MuJoCo's shadows, reflections and smoothing: in software, 4/5 of a frame's time."""
    env = getattr(env, "unwrapped", env)
    for owner in (getattr(env, "physics", None), getattr(env, "task", None), env):
        model: Any = getattr(owner, "model", None)
        if hasattr(model, "light_castshadow"):
            model.light_castshadow[:] = model.mat_reflectance[:] = model.vis.quality.offsamples = 0


def main() -> None:
    """Serve requests from stdin, for the run folder and the seed in the command's arguments."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the env prints is no reply
    torch.set_num_threads(1)
    try:
        renderer = Renderer(Path(sys.argv[1]), int(sys.argv[2]))
        for line in sys.stdin:
            path, episodes, seconds = json.loads(line)
            renderer.film(Path(path), episodes, seconds)
            print("done", file=replies)
    except TdrlError as error:
        print(" ".join(str(error).split()), file=replies)


if __name__ == "__main__":
    main()
