"""Policies as C: they compile strictly, fit a microcontroller, and act as `policy.act` does."""

import ctypes
import json
import re
import shutil
import subprocess
import sys
from functools import partial, reduce
from operator import getitem

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from onnxscript import ir
from torch import nn

from tdrl import TdrlError, load_policy, make_env
from tdrl.algorithms import ALGORITHMS
from tdrl.cli import main
from tdrl.modules import Policy
from tdrl.modules.networks.actors import DeterministicActor
from tdrl.results import export_policy
from tdrl.results.c_network import generate
from tests.helpers import ROOT, small_run
from tests.masked_envs import Doors
from tests.mixed_envs import Panel
from tests.own_envs import Guess, Team

STRICT = "-std=c99 -Wall -Wextra -Wvla -Wdouble-promotion -Werror -O2"
M4 = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
TYPES = {"float": np.float32, "int32_t": np.int32, "uint8_t": np.uint8}


class Plant(gymnasium.Env):
    """Its readings lie far from 0, and it takes and gives doubles."""

    def __init__(self, observations=None, low=-1.0, high=1.0):
        self.observation_space = observations or spaces.Box(60, 120, (6,), np.float64)
        self.action_space = spaces.Box(low, high, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, self.np_random.random() < 0.1, {}


class Levels(Panel):
    """The fewer values an integer has, the rarer it is that rounding meets a tie."""

    def __init__(self):
        super().__init__(flags=10)
        line = [spaces.MultiBinary(2), spaces.Box(np.array([0, 2]), np.array([20, 4]), dtype=int)]
        self.action_space = spaces.Dict({**self.action_space, "line": spaces.Tuple(line)})


def shell(command, folder):
    result = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr[:3000]
    return result.stdout


def built(algorithm, source, **settings):
    """A policy with statistics, and with last layers that are not near 0."""
    env = make_env(source, **{k: settings[k] for k in settings.keys() & {"frame_stack", "history"}})
    config = ALGORITHMS[algorithm](**{"hidden": (16,), **settings}).resolved(env.spaces)
    torch.manual_seed(0)
    policy = config.build(env.spaces).explorer.policy
    policy.observe(env.rollout(20, policy, break_when_any_done=False))
    for parameter in policy.module.actor.parameters():
        parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    return policy


class Compiled:
    """`policy.c`, called as its header says."""

    def __init__(self, folder):
        shell(f"gcc {STRICT} -shared -fPIC policy.c -o policy.so -lm", folder)
        self.library, header = ctypes.CDLL(folder / "policy.so"), (folder / "policy.h").read_text()
        self.macros = dict(re.findall(r"#define POLICY_(\w+) (.+)", header))
        self.arrays = {
            name: np.zeros(int(self.macros[size]), TYPES[kind])
            for kind, name, size in re.findall(r"(\w+) (\w+)\[POLICY_(\w+)\]", header)
        }
        self.state = [ctypes.create_string_buffer(b"x" * 9999)] * ("policy_state" in header)

    def reset(self):
        for state in self.state:
            self.library.policy_reset(state)

    def step(self, *inputs):
        """Return the status and the flat action."""
        arrays = list(self.arrays.values())
        for array, given in zip(arrays, inputs, strict=False):
            array[:] = np.ravel(given)
        status = self.library.policy_step(*self.state, *(array.ctypes for array in arrays))
        return status, np.concatenate(arrays[len(inputs) :])


def assert_fits_a_microcontroller(folder):
    shell(f"{M4} {STRICT} -Os -fstack-usage -c policy.c", folder)
    symbols = [
        line.split()[-2:] for line in shell("arm-none-eabi-nm policy.o", folder).splitlines()
    ]
    assert {kind for kind, _ in symbols} <= set("TtrU"), "it has writable or global data"
    assert {name for kind, name in symbols if kind == "T"} <= {"policy_step", "policy_reset"}
    libm = shell(f"arm-none-eabi-nm --defined-only $({M4} -print-file-name=libm.a)", folder).split()
    needed = {name for kind, name in symbols if kind == "U"}
    assert needed <= {name for name in libm if name.endswith("f")}
    frames = [line.split("\t") for line in (folder / "policy.su").read_text().splitlines()]
    assert {kind for *_, kind in frames} == {"static"}
    stated = dict(re.findall(r"POLICY_(\w+)_BYTES (\d+)", (folder / "policy.h").read_text()))
    assert sum(int(size) for _, size, _ in frames) < int(stated["STACK"])
    flash = int(shell("arm-none-eabi-size policy.o", folder).split()[6])
    assert -1000 < flash - int(stated["WEIGHT"]) < 8000


def largest_error(policy, folder, source, steps):
    """Over episodes of 7 steps. Every tenth observation lies far outside what the policy knows."""
    compiled, own, draw = Compiled(folder), policy.spaces, np.random.default_rng(0)
    env, error, seen = source(), 0.0, set()
    space = spaces.Dict({a: env.observation_space(a) for a in own.agents} or {})
    space = space if own.agents else env.observation_space
    space.seed(0)
    for step in range(steps):
        if step % 7 == 0:
            policy.reset()
            compiled.reset()
        raw, masks = space.sample(), []
        if isinstance(raw, np.ndarray) and raw.dtype.kind == "f" and step % 10 == 9:
            raw[draw.integers(len(raw))] *= -50
        if own.masks:
            sizes = own.action.counts
            masks = [np.concatenate([draw.permutation(n) <= draw.integers(n) for n in sizes])]
        expected = policy.act(raw, *masks)
        takes = [leaf.take for leaf in own.action.leaves] or [np.ravel]
        each = list(expected.values()) if own.agents else [expected]
        expected = np.hstack([np.ravel(take(action)) for take in takes for action in each])
        status, action = compiled.step(
            *(reduce(getitem, f.path, raw) for f in own.features), *masks
        )
        assert status == 0
        error = max(error, np.abs(action - expected).max())
        seen.add(action.tobytes())
    assert len(seen) > 1
    return error


CASES = {
    "sac": ("sac", Plant, {"hidden": (256, 256)}),
    "ppo": ("ppo", Plant, {"hidden": (64, 64)}),
    "history": ("sac", Plant, {"history": 4}),
    "mixed actions with a mask and a history": ("ppo", Levels, {"history": 2}),
    "dqn with a mask": ("dqn", Doors, {}),
    "dicts and an lstm": (
        *("ppo", partial(Guess, "nested", "multi-binary")),
        {"recurrent": "lstm", "memory_size": 4},
    ),
    "stacked images and a gru": (
        *("sac", partial(Guess, "image")),
        {"recurrent": "gru", "memory_size": 4, "frame_stack": 2},
    ),
    "agents": ("ppo", Team, {"share_parameters": False}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_c_acts_as_the_policy_does(case, tmp_path):
    algorithm, source, settings = CASES[case]
    policy = built(algorithm, source, **settings)
    export_policy(policy, tmp_path / "policy.c")
    assert_fits_a_microcontroller(tmp_path)
    error = largest_error(policy, tmp_path, source, 200 if "images" in case else 1000)
    assert error <= (1e-4 if source is Levels else 1e-5)  # its wide actions feed its history


@pytest.mark.slow
def test_a_trained_run_records_its_timing_and_keeps_its_range(tmp_path, capsys):
    source = partial(Plant, low=0.0, high=100.0)
    run = small_run("sac", tmp_path / "run", env=source, action_repeat=3, steps=300, warmup=150)
    main(["export", str(run), "--format", "c"])
    assert "Repeat each action for 3 frames" in capsys.readouterr().out
    # Near 100, neighbouring floats are 0.8e-5 apart.
    assert largest_error(load_policy(run), run, source, 1000) <= 1e-5 * 50
    macros, header = Compiled(run).macros, (run / "policy.h").read_text()
    assert macros["ACTION_REPEAT"] == "3" and "PERIOD" not in macros
    assert "[0..1]: from 0 to 100" in header
    for text in (header, (run / "policy.c").read_text()):
        assert not re.search(r"/\w+/|\w:\\", text), "it names a folder"

    export_policy(load_policy(run), run / "policy.onnx", period=0.02)
    recorded = json.loads(onnx.load(run / "policy.onnx").metadata_props[-1].value)
    assert (recorded["action_repeat"], recorded["period"]) == (3, 0.02)


class Faulty(Doors):
    def __init__(self):
        super().__init__("info", parts=[2, 2])
        self.observation_space["gear"] = spaces.MultiDiscrete([2, 3], start=[-1, 5])

    def observe(self):
        self.observation_space, space = {"x": None}, self.observation_space
        observation, info = super().observe()
        self.observation_space = space
        return observation | {"gear": np.array([0, 5])}, info


@pytest.mark.slow
def test_a_faulty_input_changes_neither_the_action_nor_the_state(tmp_path):
    export_policy(built("ppo", Faulty, recurrent="gru", memory_size=4), tmp_path / "policy.c")
    compiled = Compiled(tmp_path)
    compiled.reset()
    good = {"observation_gear": [-1, 7], "observation_x": [1, 2], "action_mask": [0, 1, 2, 0]}
    good = {name: good[name] for name in compiled.arrays if name != "action"}
    status, action = compiled.step(*good.values())
    assert status == 0 and action.tolist() == [1, 0]
    state = compiled.state[0].raw
    for fault in (
        *({"observation_x": [0, value]} for value in (np.nan, -np.inf)),
        *({"observation_gear": gear} for gear in ([-2, 5], [1, 5], [0, 4], [0, 8])),
        *({"action_mask": mask} for mask in ([0, 0, 1, 1], [1, 1, 0, 0])),
    ):
        status, action = compiled.step(*(good | fault).values())
        assert (status, action.tolist()) == (1, [1, 0]) and compiled.state[0].raw == state, fault


PROGRAM = """
#include "2nd öfen-%s.h"
#include "pump.h"
int main() {
    float a = 0, b[POLICY_2ND_U00F6FEN_S_ACTION_SIZE], c[PUMP_ACTION_SIZE], seen[6] = {};
    static_assert(PUMP_PERIOD == 1e-5f && PUMP_ACTION_REPEAT == 2, "");
    return policy_2nd_u00f6fen_s_step(&a, &a, &a, &a, b) + pump_step(seen, c);
}
"""


@pytest.mark.slow
def test_two_policies_with_odd_names_join_one_cpp_program(tmp_path):
    keys = "*/ oops /*", "a", "A", "温度??/\n\\"
    odd = spaces.Dict({key: spaces.Box(0, 1, ()) for key in keys})
    export_policy(built("td3", partial(Plant, odd)), tmp_path / "2nd öfen-%s.c")
    own = Policy(plain := make_env(Plant).spaces, DeterministicActor(*plain.specs()))
    layers = nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.SiLU(), nn.ELU(), nn.Softmax(-1)
    own.module.actor.net = nn.Sequential(*layers, nn.Linear(8, 2))
    export_policy(own, tmp_path / "pump.c", action_repeat=2, period=1e-5)
    assert "observation['温度? ?/\\n\\\\']" in (tmp_path / "2nd öfen-%s.h").read_text()
    (tmp_path / "main.cpp").write_text(PROGRAM)
    shell(f"gcc {STRICT} -c *.c && g++ -Wall -pedantic -Werror main.cpp *.o && ./a.out", tmp_path)
    shell(f"{M4} {STRICT} -c pump.c", tmp_path)
    shell(f"{M4} -nostartfiles -Wl,-e,pump_step pump.o -lm -o pump.elf", tmp_path)

    header = tmp_path / "pump.h"  # as if it were left from an earlier export
    header.write_text(re.sub(r"CHECKSUM \w+", "CHECKSUM 1", header.read_text()))
    with pytest.raises(AssertionError, match="from another export"):
        shell("gcc -fsyntax-only pump.c", tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mine.c", {}, "mine.h is not a tdrl export"),
        ('a"b.c', {}, "cannot include"),
        ("math.c", {}, "would hide"),
        ("policy.h", {}, "must end in"),
        ("policy.c", {"period": 0}, "above 0"),
        ("policy.c", {"action_repeat": 1.5}, "whole number"),
    ],
)
def test_mistakes_write_nothing(name, options, message, tmp_path):
    (tmp_path / "mine.h").write_text("Mine")
    with pytest.raises(TdrlError, match=message):
        export_policy(load_policy(ROOT / "tests/stored/v2/trained/sac"), tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "operation", "message"),
    [
        ("<float[2] w = {1, nan}>", "Add(x, w)", "weights that are NaN"),
        ("", "own.Magic(x)", "cannot write the network in C: .*Magic"),
        ("", "Bernoulli(x)", "would need double precision"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(weights, operation, message):
    head = '<ir_version: 10, opset_import: ["" : 20, "own" : 1]>'
    text = f"{head} g (float[2] x) => (float[2] y) {weights} {{ y = {operation} }}"
    with pytest.raises(TdrlError, match=message):
        generate(ir.from_proto(onnx.parser.parse_model(text)))


def test_a_missing_generator_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "emx_onnx_cgen", None)
    with pytest.raises(TdrlError, match=r"pip install 'tdrl\[c\]'"):
        export_policy(load_policy(ROOT / "tests/stored/v2/trained/sac"), tmp_path / "policy.c")


def test_a_policy_finds_its_run_and_no_other_programs_config(tmp_path):
    run = ROOT / "tests/stored/v2/trained/sac"
    assert export_policy(load_policy(run), tmp_path / "a.pt2")["action_repeat"] == 1
    shutil.copy(run / "policy.safetensors", tmp_path)
    (tmp_path / "config.json").write_text('{"action_repeat": 5}')
    assert export_policy(load_policy(tmp_path), tmp_path / "a.pt2")["action_repeat"] is None
