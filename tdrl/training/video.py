"""Recording a run's policy. It happens in a child process, since a broken GL stack aborts."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tdrl.envs.mujoco_setup import NO_GL, working_backend
from tdrl.errors import TdrlError

SECONDS, FRAMES_PER_SECOND = 10, 20
_TIMEOUT = 300


def record_video(run_dir: Path, path: Path, seed: int) -> str | None:
    """Write the start of one deterministic episode to `path`; or return why that cannot be done."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment.setdefault("SDL_VIDEODRIVER", "dummy")
    environment.setdefault("SDL_AUDIODRIVER", "dummy")
    backend = working_backend() if "mujoco" in sys.modules else "disable"
    environment["MUJOCO_GL"] = backend or "disable"
    environment.pop("PYOPENGL_PLATFORM", None)
    code = f"from {__name__} import _main; _main()"
    command = [sys.executable, "-c", code, str(run_dir), str(path), str(seed)]
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return f"rendering took more than {_TIMEOUT} seconds"
    if child.returncode == 0:
        return None
    last_line = (child.stderr.strip().splitlines() or ["the renderer crashed"])[-1]
    return NO_GL if backend is None and last_line != _NO_FRAMES else last_line


_NO_FRAMES = "the env renders nothing; a factory can take render_mode and pass it to its env"


def _main() -> None:
    try:
        _record(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    except TdrlError as error:
        sys.exit(str(error))


def _record(run_dir: Path, path: Path, seed: int) -> None:
    import imageio.v2 as imageio
    import torch
    from tensordict import TensorDict

    from tdrl.envs.episodes import EpisodeStream
    from tdrl.envs.sources import make_simulator
    from tdrl.modules import load_policy
    from tdrl.training.config import read_config

    torch.set_num_threads(1)
    config, policy = read_config(run_dir), load_policy(run_dir)
    name = config.get("eval_env") or config["env"]
    if name.startswith("object:"):
        raise TdrlError("the renderer's process needs the env by name, as module:factory")
    simulator = make_simulator(name, seed, True, config.get("env_kwargs"))
    limits = config["action_repeat"], config["max_episode_steps"], config.get("reset_cost")
    stream = EpisodeStream(simulator, seed, *limits, policy.spaces, config.get("pixels", False))
    # Software rendering is slow, so frames are skipped.
    decisions_per_second = simulator.frames_per_second / config["action_repeat"]
    stride = max(round(decisions_per_second / FRAMES_PER_SECOND), 1)
    stream.reset()
    frames: list[Any] = []
    for decision in range(max(round(SECONDS * decisions_per_second), 1)):
        if decision % stride == 0:
            frames.append(simulator.render())
            if frames[-1] is None:
                raise TdrlError(_NO_FRAMES)
        action = policy(TensorDict(stream.entries))["action"].numpy()
        if any(stream.step(action)[1:]):
            break
    simulator.close()
    path.parent.mkdir(exist_ok=True)
    imageio.mimwrite(path, frames, fps=decisions_per_second / stride, macro_block_size=2)
