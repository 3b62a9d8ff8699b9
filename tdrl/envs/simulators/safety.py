"""Safety-Gymnasium 1.0.0 on today's MuJoCo and Gymnasium, which its own pins rule out."""

import functools
import importlib
import importlib.util
import itertools
import math
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from tdrl.envs.simulators.adapters import GymnasiumSimulator
from tdrl.envs.simulators.mujoco_setup import cannot_render, import_suite
from tdrl.errors import EnvError
from tdrl.global_state import without_warnings

_PACKAGE, _VERSION = "safety_gymnasium", "1.0.0"
_INSTALL = f"pip install --no-deps safety-gymnasium=={_VERSION}"
SAFETY_TASKS = {
    f"Safety{robot}{task}{level}-v0": robot
    for robot, task, level in itertools.product(
        ("Point", "Car", "Racecar", "Ant", "Doggo"), ("Goal", "Button", "Push", "Circle"), (0, 1, 2)
    )
}
"""The navigation tasks, each with its robot."""
VELOCITY_TASKS = {
    f"Safety{robot}Velocity-{version}": f"safety_{module}_velocity_{version}"
    for robot, module in {
        "Ant": "ant",
        "HalfCheetah": "half_cheetah",
        "Hopper": "hopper",
        "Humanoid": "humanoid",
        "Swimmer": "swimmer",
        "Walker2d": "walker2d",
    }.items()
    for version in ("v0", "v1")
}
"""Gymnasium's robots under a speed limit, each with its module in the package."""


class SafetySimulator(GymnasiumSimulator):
    """The Safety-Gymnasium task `name`, from the package itself."""

    def __init__(self, name: str) -> None:
        builder, state = _import_builder(), np.random.get_state()
        with without_warnings(RuntimeWarning):  # float32 bounds on a float64 box
            env = builder(name, {"agent_name": SAFETY_TASKS[name]})
        np.random.set_state(state)  # it drew a seed, which every reset replaces
        # Checking each observation against unbounded boxes is slow.
        env.task.obs_info.obs_space_dict.contains = lambda observation: True
        super().__init__(env)
        self.declare_costs(1)
        self.time_limit = env.task.num_steps
        env.reset(seed=0)
        task = env.task
        self.frames_per_second = 1 / (task.model.opt.timestep * task.sim_conf.frameskip_binom_n)
        self._renderer: Any = None
        self._sense, task.obs = task.obs, lambda: None  # it is slow, and not always needed
        self._sensors, task.observation_flatten = list(task.obs_info.obs_space_dict), False

    def reset(self, seed: int) -> Any:
        self.close()  # the renderer, since each episode has a model of its own
        super().reset(seed)
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        _, reward, terminated, truncated = super().step(action)
        wanted = self.observes or terminated or truncated
        return self._observe() if wanted else None, reward, terminated, truncated

    def render(self) -> np.ndarray:
        import mujoco

        task, options = self.env.task, mujoco.MjvOption()
        options.geomgroup[:] = 1
        try:
            self._renderer = self._renderer or mujoco.Renderer(task.model, 240, 320)
        except (mujoco.FatalError, AttributeError) as error:
            raise cannot_render(error) from error
        self._renderer.update_scene(task.data, "fixedfar", options)
        return self._renderer.render()

    def _observe(self) -> np.ndarray:
        """What Gymnasium's `flatten` would give, in a fraction of its time."""
        readings = self._sense()
        return np.concatenate([readings[name] for name in self._sensors], axis=None)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None


class VelocitySimulator(GymnasiumSimulator):
    """The Safety-Gymnasium task `name` of `VELOCITY_TASKS`, with its constructor's `options`."""

    def __init__(self, name: str, **options: Any) -> None:
        _import_builder()
        # Its speed marker draws through a viewer interface that MuJoCo no longer has.
        markers: Any = importlib.import_module(f"{_PACKAGE}.utils.task_utils")
        markers.add_velocity_marker = markers.clear_viewer = lambda *_, **__: None
        module = importlib.import_module(f"{_PACKAGE}.tasks.safe_velocity.{VELOCITY_TASKS[name]}")
        super().__init__(getattr(module, f"{name.partition('-')[0]}Env")(**options))
        self.declare_costs(1)
        self.time_limit, self._frames = 1000, 0

    def reset(self, seed: int) -> Any:
        self._frames = 0
        return super().reset(seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        observation, reward, terminated, _ = super().step(action)
        self._frames += 1
        return observation, reward, terminated, self._frames == self.time_limit


class _Color(np.ndarray):
    """Since Python 3.11, a dataclass's default has to be hashable."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class _ScalarViews:
    """A model whose `sensor(i).objid` is the number that the package takes it for."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def sensor(self, key: int | str) -> Any:
        view = self._model.sensor(key)
        scalars = {name: getattr(view, name).item() for name in ("type", "objtype", "objid")}
        return SimpleNamespace(id=view.id, name=view.name, dim=view.dim, **scalars)

    def joint(self, key: int) -> Any:
        return SimpleNamespace(type=self._model.joint(key).type.item())


@functools.cache
def _import_builder() -> Any:
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None:
        raise EnvError(f"Safety-Gymnasium is not installed. Install it with:\n  {_INSTALL}")
    if (found := metadata.version(_PACKAGE)) != _VERSION:
        raise EnvError(f"tdrl adapts Safety-Gymnasium {_VERSION}, not {found}. Run:\n  {_INSTALL}")
    import_suite()
    # An empty shell of the package: its __init__ needs the pinned Gymnasium.
    sys.modules.setdefault(_PACKAGE, importlib.util.module_from_spec(spec))
    colors = importlib.import_module(f"{_PACKAGE}.assets.color").COLOR
    colors.update({name: color.view(_Color) for name, color in colors.items()})
    _accept_one_element_arrays(importlib.import_module(f"{_PACKAGE}.bases.base_agent"))
    _lighten_resets(importlib.import_module(f"{_PACKAGE}.world"))
    layouts = importlib.import_module(f"{_PACKAGE}.utils.random_generator").RandomGenerator
    layouts.build_layout = _build_layout
    builder = importlib.import_module(f"{_PACKAGE}.builder")
    builder.BaseTask._obs_lidar_pseudo = _lidar
    return builder.Builder


def _accept_one_element_arrays(base_agent: Any) -> None:
    find_sensors = base_agent.BaseAgent._init_jnt_sensors

    def with_scalar_views(agent: Any) -> None:
        model = agent.engine.model
        agent.engine.model = _ScalarViews(model)
        find_sensors(agent)
        agent.engine.model = model

    base_agent.BaseAgent._init_jnt_sensors = with_scalar_views
    base_agent.float = lambda value: np.asarray(value).item()
    # Faster than its own, which is called for each hazard at each step.
    base_agent.BaseAgent.dist_xy = lambda agent, pos: math.dist(pos[:2], agent.pos[:2])


def _lighten_resets(world: Any) -> None:
    """Every reset parses the asset list and compiles a skybox of 800 MB."""
    assets = world.yaml.safe_load(Path(world.BASE_DIR, "configs", "assets.yaml").read_text())
    sky = {"@builtin": "flat", "@rgb1": ".6 .7 .8", "@rgb2": ".6 .7 .8", "@width": 8, "@height": 8}
    assets["textures"]["skybox"] = {"@type": "skybox", **sky}
    world.yaml = SimpleNamespace(load=lambda *_, **__: assets, FullLoader=None)


def _build_layout(self: Any) -> dict[str, np.ndarray]:
    """The package's rejection sampling, draw for draw, without its NumPy calls per pair.

    A crowded task takes tens of thousands of draws. No object of these tasks has two regions.
    """
    generator, drawn = self.random_generator, 0
    state = generator.get_state()

    def points() -> Iterator[list[float]]:
        while True:
            yield from generator.random_sample((256, 2)).tolist()

    wanted = []
    for regions, keepout in self.placements.values():
        (region,) = regions or [self.placements_extents]
        left, low, right, high = self.constrain_placement(region, keepout)
        wanted.append((complex(left, low), right - left, high - low, keepout))
    stream, placed = points(), list[tuple[complex, float]]()
    while len(placed) < len(wanted):
        corner, width, height, keepout = wanted[len(placed)]
        for u, v in itertools.islice(stream, 100):
            point, drawn = corner + complex(width * u, height * v), drawn + 2
            for other, clearance in placed:
                if abs(point - other) < clearance + keepout:
                    break
            else:
                placed.append((point, keepout + self.placements_margin))
                break
        else:
            placed.clear()
    generator.set_state(state)
    generator.random_sample(drawn)
    places = (np.array([point.real, point.imag]) for point, _ in placed)
    layout = self.layout = dict(zip(self.placements, places, strict=True))
    return layout


def _lidar(task: Any, positions: Any) -> np.ndarray:
    """The package's readings in plain floats, which is faster."""
    bins, reach = task.lidar_conf.num_bins, task.lidar_conf.max_dist
    offsets = np.array(positions, float, ndmin=2)
    body = task.data.body("agent")
    axes = body.xmat.reshape(3, 3)[:, :2]
    readings = [0.0] * bins
    for x, y in ((offsets[:, :2] - body.xpos[:2]) @ axes[:2] - body.xpos[2] * axes[2]).tolist():
        strength = max(reach - math.hypot(x, y), 0) / reach
        index, part = divmod(math.atan2(y, x) % math.tau / (math.tau / bins), 1)
        for side, share in ((0, 1), (1, part), (-1, 1 - part)):
            at = (int(index) + side) % bins
            readings[at] = max(readings[at], share * strength)
    return np.array(readings)
