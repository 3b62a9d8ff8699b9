"""An agent's way into its loop: completed from the config, checked, and joined to the run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import nn

from tdrl.agents import Agent, Rewards, Rollouts
from tdrl.algorithms import AlgorithmConfig, OffPolicyConfig
from tdrl.collectors.plant import PlantCollector
from tdrl.config.record import add_to_config
from tdrl.errors import TdrlError, log
from tdrl.learners.optimizers import has_scheduler
from tdrl.objectives import Caution
from tdrl.protocols import Learner, Observer, Replay, RolloutLearner, Schedule, Source, Stateful
from tdrl.training.applied import not_applied
from tdrl.training.init import catch_up
from tdrl.training.off_policy import OffPolicyLoop
from tdrl.training.on_policy import OnPolicyLoop
from tdrl.training.rehearsal import rehearsing
from tdrl.training.replays import beside_transforms, follow_discount

if TYPE_CHECKING:
    from tdrl.training.run import Run


def train_agent(run: "Run[Any]", agent: Agent, source: Source, replay: Replay | None) -> None:
    """Do the work of `Run.train`."""
    config = run.config
    run.agent = agent = _completed(run, agent, replay)
    run.constraint = agent.constraint or run.constraint
    if agent.rollouts is not None and replay is None:
        replay = run.buffer
    unapplied = not_applied(config, run.setup.chosen, agent, source, replay, run.resuming)
    schedules = [*_schedules(config, agent, replay), *agent.schedules]
    rewards = agent.rewards or Rewards()
    if isinstance(rewards.own, Observer) and rewards.own not in run.observers:
        run.observers.append(rewards.own)

    loop: OffPolicyLoop | OnPolicyLoop
    if agent.rollouts is not None:
        loop = OnPolicyLoop(run, agent, replay)
    else:
        own: Any = run.data.replay
        if isinstance(config, OffPolicyConfig) and own is not None and replay is run.data.replay:
            replay = config.replay(run, own, agent)
        loop = OffPolicyLoop(run, agent, source, replay)

    parts = rewards.parts()
    if isinstance(rewards.own, Observer):  # the run saves its observers
        parts.pop("reward", None)
    if isinstance(caution := getattr(agent.loss, "caution", None), Caution):
        parts["caution"] = caution
        schedules.append(lambda _: caution.set_steps(_decisions(run)))
    saved = run.checkpoint.saved
    if (saved is None or "same discount" in saved) and follow_discount(agent.loss, replay):
        parts["same discount"] = nn.Module()  # a stored run without this mark goes on as it was
    parts |= _stateful(run, {"learner": agent.learner, "explorer": agent.explorer, **loop.parts})
    run.data.check_room(source, run.setup.envs.has_built)
    run.begin(agent.explorer, rewards.unscale_values(agent.loss), source, parts)
    if unapplied:
        add_to_config(run.path, not_applied=unapplied)

    start = max((agent.warmup or 0) - run.data.reused_frames, 0)
    hold = catch_up(config, run.policy, agent.learner, start, run.cleanup)
    if isinstance(source, PlantCollector) and not run.done:  # it is not to wait for the compiler
        with run.signals.at_once(), rehearsing(source, parts) as make_episode:
            for step in (config.steps, run.step):  # the first update, and the last
                for schedule in schedules:
                    schedule(step / config.steps)
                hold(step)
                loop.rehearse(make_episode)
    batches = loop.batches(source)
    while not run.done:
        for schedule in schedules:
            schedule(run.step / config.steps)
        hold(run.step)
        loop.turn(batches)
    run.finish()


def train_off_policy(
    run: "Run[Any]",
    source: Source,
    replay: Replay,
    learner: Learner,
    explorer: nn.Module,
    **attributes: Any,
) -> None:
    """Call `run.train` with an `Agent` of these parts, and of its further `attributes`."""
    run.train(Agent(explorer, learner, **attributes), source, replay)


def train_on_policy(
    run: "Run[Any]",
    source: Source,
    rollouts: Rollouts,
    learner: RolloutLearner,
    explorer: nn.Module,
    *,
    schedules: Sequence[Schedule] = (),
) -> None:
    """Call `run.train` with an on-policy `Agent` of these parts."""
    run.train(Agent(explorer, learner, schedules=schedules, rollouts=rollouts), source)


def _decisions(run: "Run[Any]") -> float:
    """Those that there are to learn from, with any of `--buffer`."""
    frames = run.data.reused_frames + (0 if run.config.offline else run.step)
    return float(frames / run.config.action_repeat)


def _completed(run: "Run[Any]", agent: Agent, replay: Replay | None) -> Agent:
    if not isinstance(run.config, AlgorithmConfig):
        return agent
    agent = run.config.complete(agent, run.spaces)
    rewards = agent.rewards or Rewards()
    if (saved := run.checkpoint.saved) is None:
        return replace(agent, rewards=beside_transforms(rewards, replay))
    # A resumed run goes on with the parts that it was trained with.
    scale = rewards.scale if "reward scale" in saved else None
    novelty = rewards.novelty if "novelty" in saved else None
    return replace(agent, rewards=replace(rewards, scale=scale, novelty=novelty))


def _schedules(config: Any, agent: Agent, replay: Replay | None) -> list[Schedule]:
    """They are made last, so that they are of the optimiser and the loss that really train."""
    if not isinstance(config, AlgorithmConfig):
        return []
    if (first := agent.optimizer) is None:
        return config.agent_schedules(agent)
    if has_scheduler(first):  # the user's, which the config's schedules would undo
        constant: dict[str, Any] = {"lr_schedule": "constant", "final_lr": 1.0}
        config = replace(config, **{k: v for k, v in constant.items() if hasattr(config, k)})

    def hand_on_rates(_: float) -> None:
        if agent.optimizer is not first:  # an observer has replaced it
            for new, old in zip(agent.optimizer.param_groups, first.param_groups, strict=False):
                new["lr"] = old["lr"]

    of_optimizer = config.schedules(first, replay)
    return [
        *config.agent_schedules(agent),
        *of_optimizer,
        *([hand_on_rates] if of_optimizer else []),
    ]


def _stateful(run: "Run[Any]", parts: dict[str, Any]) -> dict[str, Any]:
    """Return those of a loop's parts that can join a checkpoint. Without all, none is resumed.

    A learner needs no state of its own if the script registers its loss and optimiser.
    """
    for name, part in parts.items():
        if isinstance(part, Stateful) or (name == "learner" and run.checkpoint.parts):
            continue
        problem = f"The {name}, a {type(part).__name__}, has no state_dict and load_state_dict"
        if run.resuming:
            raise TdrlError(
                f"{problem}, so the checkpoint lacks it. To start a new run from this one's "
                f"policy, give --init {run.path} in place of --resume."
            )
        log.warning(f"{problem}, so this run cannot be resumed.")
    return {name: part for name, part in parts.items() if isinstance(part, Stateful)}
