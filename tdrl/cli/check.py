"""`tdrl check`."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdrl.cli.reporting import Parser
from tdrl.cli.values import read_kwargs, read_value
from tdrl.global_state import importing

if TYPE_CHECKING:
    from tdrl.spaces import ActionSpace


def check_command(arguments: list[str]) -> None:
    """Run `tdrl check`. It exits with status 1 if the env has a problem."""
    parser = Parser(prog="tdrl check", description="Try an env out, and say what fits it.")
    parser.add_argument("env", metavar="ENV", help="a name, or module:factory")
    parser.add_env_kwargs()
    trying = parser.add_mutually_exclusive_group()
    trying.add_argument("--steps", default="2000", help="at most, in up to 10 s (default: 2000)")
    trying.add_argument("--real", action="store_true", help="only open and close a real plant")
    options = parser.parse_args(arguments)
    steps, kwargs = read_value("--steps", int, options.steps), read_kwargs(options.env_kwargs)

    with importing():
        from tdrl.algorithms.support import algorithms_for
        from tdrl.envs.checking import look_at_plant, try_out

    if options.real:
        trial = look_at_plant(options.env, kwargs)
    else:
        trial = try_out(options.env, max(steps, 1), kwargs=kwargs)
    spaces = trial.spaces
    lines = {"observation": f"{spaces.observation_size} numbers"}
    lines |= {key: f"{f.name}, an image of {list(f.shape)}" for key, f in spaces.images.items()}
    lines["action"] = f"\n{'':13}".join(_describe(spaces.action))
    if spaces.masks:
        lines["action mask"] = f"from the env's {spaces.mask_source}"
    if spaces.agents:
        lines["agents"] = ", ".join(map(str, spaces.agents))
    lines["costs"] = str(spaces.costs or "none")
    if options.real:
        lines["costs"] = str(spaces.costs or "none declared, as num_costs")
        lines["episodes"] = "not tried: the plant was opened and closed, with no reset or step"
    else:
        lines["speed"] = f"{trial.steps / max(trial.seconds, 1e-9):,.0f} steps/s"
    if trial.lengths:
        lines["episodes"] = (
            f"{min(trial.lengths)} to {max(trial.lengths)} steps; "
            f"acting at random returns {statistics.mean(trial.returns):.4g}"
        )
    lines["algorithms"] = ", ".join(algorithms_for(spaces))
    print(*(f"{name:13}{text}" for name, text in lines.items()), sep="\n")
    if trial.problems:
        print(*(f"Problem: {text}" for text in trial.problems.values()), sep="\n")
        raise SystemExit(1)
    print("No problems found.")


def _describe(action: "ActionSpace") -> list[str]:
    """A line on the whole action, and one on each array of a Dict or a Tuple."""

    def told(columns: Sequence[int], label: str = "choices of ") -> str:
        first, texts = len(action.low), []
        if numbers := [i for i in columns if i < first]:
            low, high = min(action.low[i] for i in numbers), max(action.high[i] for i in numbers)
            rounded = ", rounded" if action.is_whole[numbers].all() else ""
            texts.append(f"{len(numbers)} from {low:g} to {high:g}{rounded}")
        if counts := [action.counts[i - first] for i in columns if i >= first]:
            texts.append(f"{label}{counts}")
        return " and ".join(texts)

    whole = action.choices or (told(action.columns) if action.low else told(action.columns, ""))
    each = [f"{leaf.name}: {told(leaf.columns)}" for leaf in action.leaves if leaf.path]
    return [f"{action.kind}: {whole}", *each]
