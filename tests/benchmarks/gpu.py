"""Check a GPU against the CPU, and time it beside eager TorchRL, within ten minutes.

    uv run python -m tests.benchmarks.gpu [--device cuda:1] [--quick] [updates resume ...]

Each group of rows has a process and a share of the time, so a failure costs only its own rows.
`--device cpu --quick` tries the command where there is no GPU.
"""

import argparse
import contextlib
import json
import logging
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tdrl
from tdrl.algorithms import ALGORITHMS, OnPolicyConfig
from tdrl.protocols import Observer
from tdrl.training.checkpoint import read_checkpoint
from tests.benchmarks import contenders, stock_loops
from tests.benchmarks.batches import PendulumEnv
from tests.benchmarks.cases import CASES, TORCH_PENDULUMS
from tests.helpers import differences, small_config

SECONDS = 570
TOLERANCE = 0.02  # rounding can flip a ReLU, and Adam then magnifies that
VARIANTS = {name: (name, {}) for name in ALGORITHMS} | {
    "sac with a GRU": ("sac", {"recurrent": "gru"}),
    "ppo with an LSTM": ("ppo", {"recurrent": "lstm", "env": "CartPole-v1"}),
    "dqn by priority": ("dqn", {"priority_alpha": 0.6}),
    "sac on pictures": ("sac", {"env": "tests.own_envs:Guess", "env_kwargs": {"view": "both"}}),
}


class HostNumbers(TorchDispatchMode):
    """Draws all random numbers on the CPU, so that a GPU gets the same ones."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        first = next((x for x in args if isinstance(x, torch.Tensor)), None)
        device = kwargs.get("device") or ("cpu" if first is None else first.device)
        on_host = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        drawn = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **on_host)
        return args[0].copy_(drawn) if op.__name__.split(".")[0].endswith("_") else drawn.to(device)


class Witness(Observer):
    """Notes the learner's mode and the batches' devices, and can end a run as a kill would."""

    def __init__(self, kill_at=None):
        self.kill_at, self.mode, self.devices = kill_at, None, set()

    def on_batch(self, run, batch):
        if self.kill_at is not None and run.step >= self.kill_at:
            raise Stop
        self.devices.add(batch["observation"].device.type)

    def on_finish(self, run):
        learner = run.agent.learner
        for inner in ("critic_learner", "learner"):  # TRPO's, and that of passes over a rollout
            learner = getattr(learner, inner, learner)
        self.mode = getattr(learner, "mode", "eager")
        if reason := getattr(learner, "reason", None):
            self.mode += f", because {reason}"


class Stop(BaseException):
    pass


@cache
def recording():
    return short_run("ppo", "cpu", learner="eager", record=True)


def short_run(variant, device, *observers, **changes):
    return tdrl.train(short_config(variant, device, **changes), observers=observers).path


def short_config(variant, device, **changes):
    """About twenty updates, in a new folder, with a checkpoint half way through them."""
    algorithm, own = VARIANTS[variant]
    kind = ALGORITHMS[algorithm]
    settings = {"env": "Pendulum-v1", "steps": 160, "checkpoint_every": 120, "num_envs": 2}
    settings |= {"eval_episodes": 0, "learner": "compiled", "precision": "float32"}
    if algorithm.endswith("-lag"):
        settings |= {"env": "tests.toys:CostlyReach", "cost_limit": 1}
    if algorithm == "dqn":
        settings |= {"env": "CartPole-v1"}
    if issubclass(kind, OnPolicyConfig):
        settings |= {"steps_per_batch": 16, "epochs": 2}
    elif kind.offline:
        settings |= {
            "buffer": recording(),
            "steps": 20,
            "checkpoint_every": 10,
            "steps_per_batch": 2,
        }
        del settings["num_envs"]
    else:
        settings |= {"warmup": 80, "steps_per_batch": 5, "updates_per_step": 0.25}
        settings |= {"overlap": False}  # which would depend on the learner
    settings |= own | changes | {"device": device}
    settings.setdefault("run_dir", tempfile.mkdtemp(dir="."))
    return small_config(algorithm, **settings)


def distance(run, reference):
    """The larger relative difference: of the weights, or of Adam's means of the gradients."""

    def vectors(folder):
        learner = read_checkpoint(Path(folder, "checkpoints", "latest.safetensors"))["learner"]
        found = {"weights": [], "means": []}
        visit(learner, "", found)
        return [torch.cat(tensors) for tensors in found.values()]

    def visit(node, name, found):
        if isinstance(node, dict | list):
            for key, value in sorted(node.items()) if isinstance(node, dict) else enumerate(node):
                visit(value, str(key), found)
        elif isinstance(node, torch.Tensor) and (name == "exp_avg" or "weight" in name):
            found["means" if name == "exp_avg" else "weights"].append(node.flatten().double())

    pairs = zip(vectors(run), vectors(reference), strict=True)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def like_the_cpu(variant, device):
    with HostNumbers():
        runs = [short_run(variant, each, learner="eager") for each in (device, "cpu")]
    return (gap := distance(*runs)) < TOLERANCE, f"off by {gap:.1e}"


def like_eager(variant, device):
    witness = Witness()
    gap = distance(short_run(variant, device, witness), short_run(variant, device, learner="eager"))
    return gap < TOLERANCE and witness.mode == "compiled", f"off by {gap:.1e}; {witness.mode}"


def resumes_exactly(variant, device):
    kind, folder = ALGORITHMS[VARIANTS[variant][0]], tempfile.mkdtemp(dir=".")
    whole = short_run(variant, device)
    with contextlib.suppress(Stop):
        short_run(variant, device, Witness(kill_at=14 if kind.offline else 128), run_dir=folder)
    tdrl.train(kind.from_run(folder))
    different = sorted("/".join(map(str, key)) for key in differences(folder, whole))
    return (
        not different,
        f"{len(different)} entries differ, such as {different[0]}" if different else "",
    )


def takes_a_batch_of_envs(subject, device):
    """Through `make_env`, or as it is. Either way its steps have to stay on the device."""
    algorithm, _, route = subject.partition(", ")

    def run_on(where, *observers):
        envs = {"env": TORCH_PENDULUMS, "env_kwargs": {"num_envs": 8, "device": where}}
        config = short_config(algorithm, where, **envs, num_envs=8, learner="eager")
        if route != "as it is":
            return tdrl.train(config, observers=observers).path
        with tdrl.Run(config, observers=observers) as run:
            agent = run.config.build(run.spaces)
            buffer = None if agent.rollouts else run.open_buffer(**run.config.sampling())
            env = PendulumEnv(**envs["env_kwargs"])
            run.train(agent, run.make_collector(agent.explorer, env=env), buffer)
        return run.path

    with HostNumbers():
        gap = distance(run_on(device, witness := Witness()), run_on("cpu"))
    stays = witness.devices == {torch.device(device).type}
    return gap < TOLERANCE and stays, f"off by {gap:.1e}; steps on {', '.join(witness.devices)}"


def bfloat16_is_close_or_refused(variant, device):
    wide = {"hidden": (64, 64), "batch_size": 64}
    try:
        rounded = short_run(variant, device, **wide, precision="bfloat16")
    except tdrl.TdrlError as error:
        return "--precision float32" in str(error), f"refused: {error}"
    gap = distance(rounded, short_run(variant, device, **wide))
    return 0 < gap < 10 * TOLERANCE, f"off by {gap:.1e}"


def steps_per_second(loop, case, seconds):
    """Of whole turns, from the second one after the warm-up on, so without any compiling."""
    times = []

    def turns(step):
        if step > case.settings.get("warmup", 0) and step % case.turn == 0:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            times.append(time.perf_counter())
            if len(times) > 2 and times[-1] - times[1] > seconds:
                raise Stop

    with contextlib.suppress(Stop):
        loop(case, turns)
    return (len(times) - 2) * case.turn / (times[-1] - times[1])


def race(name, device, quick):
    case, stock = RACES[name]
    if quick:
        small = {"hidden": (32, 32), "batch_size": 16}
        small |= {"num_envs": 8} if case.algorithm == "ppo" else {"warmup": 32}
        case = replace(case, settings=case.settings | small, turn=128 if "ppo" in name else 16)

    def ours(where):
        envs = {"env_kwargs": {"num_envs": case.settings.get("num_envs"), "device": where}}
        envs = envs if case.algorithm == "ppo" else {}
        placed = replace(case, ours=case.ours | envs | {"device": where})
        return steps_per_second(contenders.run_tdrl, placed, seconds)

    seconds = 0 if quick else 4
    rate, on_cpu = ours(device), ours("cpu")
    theirs = steps_per_second(partial(stock, device=device), case, seconds)
    beside = f"{rate / theirs:.1f} x eager TorchRL's {theirs:,.0f}; tdrl on one core {on_cpu:,.0f}"
    return True, f"{rate:,.0f} steps/s: {beside}"


ROUTES = [f"{name}, {route}" for name in ("ppo", "sac") for route in ("by --env", "as it is")]
RACES = {
    "sac-256": (CASES["sac-256"], contenders.run_torchrl),
    "ppo-4096": (CASES["ppo-4096"], stock_loops.ppo),
    "pictures": (CASES["pictures"], stock_loops.dqn),
}
# What each row says, its function, its subjects, and the group's share of the time.
GROUPS = {
    "speed": ("speed", race, list(RACES), 3),
    "updates": ("eager updates are the CPU's", like_the_cpu, list(VARIANTS), 2),
    "graphs": ("compiled updates are the eager ones", like_eager, list(VARIANTS), 2),
    "resume": ("it resumes exactly", resumes_exactly, list(VARIANTS), 2),
    "envs": ("its batch of envs is the CPU's", takes_a_batch_of_envs, ROUTES, 1),
    "bfloat16": ("bfloat16 is close, or refused", bfloat16_is_close_or_refused, ["sac"], 1),
}


def subjects_of(group, quick):
    subjects = GROUPS[group][2]
    return ["sac", "ppo"] if quick and subjects == list(VARIANTS) else subjects


def work(group, device, quick, results):
    """In a group's process: add a line to the file `results` for each row."""
    logging.disable(logging.WARNING)
    torch.backends.cudnn.allow_tf32 = group == "speed"
    check = partial(race, quick=quick) if group == "speed" else GROUPS[group][1]
    sys.path.insert(0, str(Path.cwd()))
    with contextlib.chdir(results.parent), results.open("a", buffering=1) as lines:
        for subject in subjects_of(group, quick):
            try:
                passed, detail = check(subject, device)
            except Exception as error:
                traceback.print_exc()
                passed, detail = False, f"{type(error).__name__}: {error}"
            print(json.dumps([subject, passed, detail]), file=lines)


def rows_of(group, options, seconds):
    """Run a group in a process of its own, since an error on a GPU can spoil all that follows."""
    with tempfile.TemporaryDirectory() as folder:
        (results := Path(folder, "rows")).touch()
        command = [sys.executable, "-m", __spec__.name, group, "--device", options.device]
        command += ["--results", str(results), *["--quick"] * options.quick]
        try:
            status = subprocess.run(command, stdout=subprocess.DEVNULL, timeout=seconds).returncode
            missing = f"not reached: the process ended with status {status}"
        except subprocess.TimeoutExpired:
            missing = f"not reached in {seconds:.0f} s"
        found = {name: row for name, *row in map(json.loads, results.read_text().splitlines())}
    for subject in subjects_of(group, options.quick):
        yield GROUPS[group][0], subject, *found.get(subject, (False, missing))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quick", action="store_true", help="two algorithms, and no real timing")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"There is no group {unknown.pop()}. Choose from {', '.join(GROUPS)}.")
    if options.results:
        return work(options.groups[0], options.device, options.quick, options.results)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("There is no CUDA GPU here. To try the command, give --device cpu --quick.")
    end, rows = time.monotonic() + SECONDS, []
    for index, group in enumerate(options.groups):
        print(f"{group} ...", file=sys.stderr)
        shares = [GROUPS[later][3] for later in options.groups[index:]]
        rows += rows_of(group, options, (end - time.monotonic()) * shares[0] / sum(shares))
    name = (
        torch.cuda.get_device_name(options.device) if "cuda" in options.device else options.device
    )
    print(f"{name}, torch {torch.__version__}\n\n| Check | Of | Result | Detail |\n{'|---' * 4}|")
    for title, subject, passed, detail in rows:
        text = " ".join(detail.split())[:200].replace("|", "\\|")
        print(f"| {title} | {subject} | {'ok' if passed else 'FAILED'} | {text} |")
    sys.exit(not all(passed for _, _, passed, _ in rows))


if __name__ == "__main__":
    main()
