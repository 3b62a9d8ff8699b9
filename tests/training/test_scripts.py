"""What a script's config says is applied or refused, and the main recipe is `tdrl train sac`."""

import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torchrl import data
from torchrl.collectors import Collector
from torchrl.envs import Compose
from torchrl.objectives import SoftUpdate

import tdrl
from tdrl import Agent, Run, TdrlError, TracedLearner
from tdrl.agents import Rewards
from tdrl.algorithms import ALGORITHMS, PPOConfig, SACConfig
from tdrl.buffers import NoveltyBonus, RewardScale
from tdrl.learners.eager import named_tensors
from tdrl.modules import Explorer, Policy
from tdrl.objectives import SACLoss
from tdrl.training.checkpoint import read_checkpoint
from tests import goal_envs, own_envs, stock_losses, toys
from tests.agents.test_own_rewards import Rows, stock
from tests.helpers import ROOT, differences, metrics

BRIEF = {"env": toys.Drift, "batch_size": 16, "num_envs": 2, "steps": 80, "learner": "eager"}
BRIEF |= {"eval_episodes": 0, "video": False, "log_every": 40}
TINY = BRIEF | {"warmup": 40, "updates_per_step": 0.2}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / "run"
    return str(tdrl.train("sac", run_dir=folder, critic_hidden=(6, 5), critics=3, **TINY).path)


FLAGS = {
    "defaults": {},
    "compiled": {"learner": "compiled"},
    "buffer": {"buffer": "earlier"},
    "buffer-share": {"buffer": "earlier", "buffer_share": 0.5},
    "init": {"init": "earlier", "catch_up": 20, "hidden": None},
    "her": {"env": goal_envs.Ledge, "her": True},
    "recurrent": {"recurrent": "lstm", "sequence_length": 4, "burn_in": 2},
    "images": {"env": own_envs.Guess, "env_kwargs": {"view": "both"}, "image_shift": 1},
    "agents": {"env": own_envs.Team, "share_parameters": False},
    "discrete": {"env": toys.DiscreteReach},
    "hard targets": {"hard_update_every": 3, "actor_every": 3, "lr_schedule": "cosine"},
    "priorities": {"priority_alpha": 0.6, "n_step": 5, "overlap": False},
    "paper": {"preset": "paper"},
    "clipping": {"max_grad_norm": 0.01, "tune_temperature": False, "correlated_noise": False},
    "action range": {"action_low": (-0.5,), "action_high": (0.5,), "env": "unbounded"},
    "annealing": {"anneal_steps": 80, "final_lr": 0.2, "novelty_bonus": 0.5, "recency": 2.0},
    "critics": {"critics": 3, "combine": "min", "dynamics_weight": 1.0, "damp_spikes": True},
    "repeat": {"action_repeat": 2, "max_episode_steps": 10, "capacity": 200},
}


class Unbounded(toys.Drift):
    action_space = toys.Box(-float("inf"), float("inf"), (1,))


@pytest.mark.filterwarnings("error:The buffer does not store")
@pytest.mark.parametrize("name", FLAGS)
def test_the_recipe_gives_the_run_of_tdrl_train(name, earlier, tmp_path):
    named = {"earlier": earlier, "unbounded": Unbounded}
    settings = {k: named.get(v, v) if isinstance(v, str) else v for k, v in FLAGS[name].items()}
    settings = TINY | {"hidden": (8,)} | settings
    recipe = runpy.run_path(str(ROOT / "recipes" / "sac_dmc.py"))["main"]
    recipe(SACConfig(run_dir=tmp_path / "recipe", **settings))
    trained = tdrl.train("sac", run_dir=tmp_path / "train", **settings)
    assert differences(tmp_path / "recipe", trained.path) == []
    assert metrics(tmp_path / "recipe") == metrics(trained.path)
    assert trained.last("train/loss_qvalue") > 0
    for folder in ("recipe", "train"):
        assert "not_applied" not in tdrl.Result(tmp_path / folder).config


def script(config, make_replay=lambda run: stock(), postproc=None, **attributes):
    """It takes its networks from the config, and spells out or forgets the rest."""
    with Run(config, observers=[seen := Rows()]) as run:
        c = run.config
        plan = replace(c, recurrent=None).blueprint(run.spaces)
        actor = c.actor(plan)
        loss = SACLoss(actor, c.critic(plan), discount=0.9)
        explorer = Explorer(Policy(run.spaces, actor, True), c.exploration(plan))
        updater = SoftUpdate(loss, tau=0.05)
        learner = TracedLearner(loss, Adam(loss.parameters(), 1e-3), updater, mode="eager")
        source = Collector(run.make_env(), explorer, frames_per_batch=20, postproc=postproc)
        run.train(Agent(explorer, learner, **attributes), source, make_replay(run))
    return seen


def test_a_script_whose_critics_predict_nothing_says_so(tmp_path):
    class Plain(SACConfig):
        def critic(self, plan):
            return plan.critic(self.critic_widths)

    with pytest.raises(TdrlError, match="does not apply --self-prediction 7"):
        tdrl.train(Plain, run_dir=tmp_path, self_prediction=7, **TINY)


@pytest.mark.parametrize(
    "setting",
    [
        *(
            {"n_step": 5},
            {"workers": 1, "env": "tests.toys:Drift"},
            {"discount": 0.5},
            {"polyak": 0.2},
            {"lr": 0.1},
        ),
        *({"hard_update_every": 9}, {"actor_every": 5}, {"max_grad_norm": 1.0}, {"recency": 3.0}),
        *({"priority_alpha": 0.5}, {"recurrent": "gru"}, {"normalize": False}, {"her": True}),
        *({"temperature": 0.3}, {"tune_temperature": False}, {"target_entropy": 0.3}),
        *({"min_temperature": 0.3}, {"novelty_bonus": 0.7}, {"buffer": "earlier"}),
        *({"capacity": 900}, {"steps_per_batch": 7}),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_a_script_does_not_follow_is_refused(setting, earlier, tmp_path):
    setting = {"buffer": earlier} if "buffer" in setting else setting
    with pytest.raises(TdrlError, match="--(no-)?" + next(iter(setting)).replace("_", "-")):
        script(SACConfig(run_dir=tmp_path / "run", **TINY | setting), rewards=Rewards())
    assert not (tmp_path / "run").exists()


def test_what_a_script_leaves_open_is_applied_and_the_rest_is_recorded(tmp_path):
    settings = {"novelty_bonus": 0.7, "anneal_steps": 200, "discount": 0.9, "polyak": 0.05}
    seen = script(SACConfig(run_dir=tmp_path, **TINY | settings))
    rewards, rows = seen.agent.rewards, seen.rows[-1]
    assert rewards.novelty.weight.item() == pytest.approx(0.7 * (1 - 60 / 120))
    assert rows.shape == (4, 16) and seen.agent.learner.updates == 8
    paid = -rows["next", "observation"].abs()
    assert rows["next", "reward"].mean() == pytest.approx(
        paid.mean().item() / rewards.scale.unit, 0.2
    )
    recorded = tdrl.Result(tmp_path).config["not_applied"]
    assert recorded["temperature"] == 1 and not recorded.keys() & {*settings, "scale_rewards"}


def test_a_buffers_own_transforms_count_and_are_not_applied_twice(tmp_path):
    transform = Compose(scale := RewardScale(), NoveltyBonus(1, 0.7))
    config = SACConfig(
        run_dir=tmp_path, preset="paper", scale_rewards=True, novelty_bonus=0.7, **TINY
    )
    rows = script(config, lambda _: stock(transform=transform)).rows[-1]
    paid = -rows["next", "observation"].abs()
    assert rows["next", "reward"].mean() == pytest.approx(paid.mean().item() / scale.unit, 1e-3)
    script(
        SACConfig.from_run(tmp_path, env=toys.Drift, steps=100),
        lambda _: stock(transform=transform),
    )


@pytest.mark.parametrize("summed", [5, 3])
def test_a_collectors_multi_step_counts_as_n_step(summed, tmp_path):
    config = SACConfig(run_dir=tmp_path, n_step=5, **TINY)
    if summed == 5:
        assert (
            script(config, postproc=data.MultiStep(0.9, 5)).rows[-1]["steps_to_next_obs"].max() == 5
        )
    else:
        with pytest.raises(TdrlError, match="--n-step 5: its parts have --n-step 3"):
            script(config, postproc=data.MultiStep(0.9, 3))


def test_a_buffer_sums_with_the_discount_of_the_loss(tmp_path):
    config = SACConfig(run_dir=tmp_path, scale_rewards=False, **TINY | {"env": toys.Constant})
    for resumes in (False, True):
        if resumes:
            config = SACConfig.from_run(tmp_path, env=toys.Constant, steps=100)
        seen = script(config, lambda run: run.open_buffer(n_step=3), rewards=Rewards())
        assert seen.rows[-1]["next", "reward"].max().item() == pytest.approx(1 + 0.9 + 0.81)


@pytest.mark.parametrize("gamma", [None, 0.5])
def test_a_buffer_sums_with_the_gamma_of_a_torchrl_loss(gamma, tmp_path):
    def train(**settings):
        config = SACConfig(scale_rewards=False, **TINY | {"env": toys.Constant} | settings)
        with Run(config, observers=[seen := Rows()]) as run:
            spaces = run.spaces
            parts = stock_losses.build("td3", spaces.observation_size, spaces.action_spec())
            if gamma:
                parts.loss.make_value_estimator(gamma=gamma)
            optimizer = Adam(parts.loss.parameters(), run.config.lr)
            learner = TracedLearner(parts.loss, optimizer, parts.updater, mode="eager")
            agent = Agent(parts.actor, learner, rewards=Rewards())
            buffer = run.open_buffer(n_step=2, discount=0.1)
            run.train(agent, run.make_collector(parts.actor), buffer)
        return seen.rows[-1]["next", "reward"].max().item()

    assert train(run_dir=tmp_path / "run") == pytest.approx(1 + (gamma or 0.99))
    with pytest.raises(TdrlError, match=r"does not apply --discount 0\.7"):
        train(run_dir=tmp_path / "other", discount=0.7)


@pytest.mark.parametrize("setting", [{"record": True}, {"epochs": 3}, {"gae_lambda": 0.5}])
def test_an_on_policy_setting_that_a_script_does_not_follow_is_refused(setting, tmp_path):
    with Run(PPOConfig(run_dir=tmp_path, **BRIEF | setting)) as run:
        agent = PPOConfig(batch_size=16, learner="eager").build(run.spaces)
        with pytest.raises(TdrlError, match=f"does not apply --{next(iter(setting))[:3]}"):
            run.train(agent, run.make_collector(agent.explorer))


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_our_own_algorithms_follow_all_their_settings(name, preset, earlier, tmp_path, monkeypatch):
    kind, env = ALGORITHMS[name], toys.DiscreteReach if name == "dqn" else toys.CostlyReach
    settings = {"env": toys.Drift, "buffer": earlier} if kind.offline else {"env": env}
    settings |= {"steps": 1, "eval_episodes": 0, "video": False, "hidden": (8,), "learner": "eager"}
    monkeypatch.setattr(Run, "done", True)
    result = tdrl.train(name, run_dir=tmp_path, preset=preset, **settings)
    assert "not_applied" not in result.config


def test_a_subclass_that_uses_the_entropy_options_trains_as_sac_does(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Same(SACConfig):
        def make_agent(self, plan):
            actor = self.actor(plan)
            loss = SACLoss(actor, self.critic(plan), combine=self.combine, **self.entropy_options())
            return self.assemble(plan, actor, loss, self.exploration(plan))

    settings = TINY | {"min_temperature": 0.2, "actor_every": 3, "anneal_steps": 80}
    runs = [tdrl.train(k, run_dir=tmp_path / k.__name__, **settings) for k in (Same, SACConfig)]
    assert differences(runs[0].path, runs[1].path) == []


@dataclass(frozen=True, kw_only=True)
class OtherOptimizer(SACConfig):
    way: str = "hook"

    def make_optimizer(self, parameters):
        if self.way == "list":
            return [AdamW(parameters[:2], self.lr), SGD(parameters[2:], 10 * self.lr)]
        return AdamW(parameters, self.lr) if self.way == "hook" else Adam(parameters, self.lr)

    def make_agent(self, plan):
        agent = super().make_agent(plan)
        old, new = agent.learner, AdamW(agent.learner.parameters, self.lr)
        if self.way == "attribute":
            old.optimizer = new
        options = {"transform": old.transform, "every": old.every, "mode": self.learner}
        learner = TracedLearner(old.loss, new, old.target_updater, **options)
        return replace(agent, learner=learner) if self.way == "learner" else agent


class Replacing(tdrl.Observer):
    def on_start(self, run):
        self.agent = run.agent
        self.first = [x.detach().clone() for x in run.agent.learner.parameters]
        if run.config.way == "observer":
            run.agent.learner.optimizer = AdamW(run.agent.learner.parameters, run.config.lr)


def test_every_way_to_another_optimiser_follows_the_schedule(tmp_path):
    for way in ("hook", "attribute", "learner", "observer", "list"):
        settings = TINY | {"way": way, "lr_schedule": "linear", "run_dir": tmp_path / way}
        settings |= {"self_prediction": 0}  # its gradients are too large for SGD at this rate
        tdrl.train(OtherOptimizer, observers=[seen := Replacing()], **settings)
        rates = [each.param_groups[0]["lr"] for each in seen.agent.optimizers]
        assert rates == pytest.approx([1e-3 / 8, 1e-2 / 8] if way == "list" else [1e-3 / 8])
        assert type(seen.agent.optimizers[0]) is AdamW
        assert not any(map(torch.equal, seen.first, seen.agent.learner.parameters))
        assert way == "list" or differences(tmp_path / way, tmp_path / "hook") == []


def test_a_torch_scheduler_is_left_in_charge(tmp_path):
    with Run(SACConfig(run_dir=tmp_path, lr=0.01, **TINY)) as run:
        agent = run.config.build(run.spaces)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(agent.optimizer, 0.5)
        agent.optimizer.step()  # torch wants that before the scheduler's first step
        agent = replace(agent, schedules=[lambda _: scheduler.step()])
        buffer = run.open_buffer(**run.config.sampling())
        run.train(agent, run.make_collector(agent.explorer), buffer)
    assert run.config.final_lr < 1 and agent.optimizer.param_groups[0]["lr"] == 0.01 / 2**8
    assert tdrl.Result(tmp_path).config["not_applied"] == {"final_lr": 1}


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda _: None, "needs an optimiser"), (lambda p: [Adam(p), SGD(p[:1])], "step twice")],
)
def test_what_is_no_optimiser_is_refused(make, message, monkeypatch):
    monkeypatch.setattr(SACConfig, "make_optimizer", lambda _, parameters: make(parameters))
    with pytest.raises(TdrlError, match=message):
        SACConfig().build(tdrl.make_env(toys.Drift).spaces)


class MyActor(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 2))


def test_an_actors_class_is_built_after_seeding(tmp_path):
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        torch.manual_seed(len(name) + ord(name[0]))
        tdrl.train("sac", actor=MyActor, seed=seed, run_dir=tmp_path / name, **TINY)
    assert differences(tmp_path / "first", tmp_path / "again") == []
    assert differences(tmp_path / "first", tmp_path / "other") != []


class Critics(tdrl.Observer):
    def on_start(self, run):
        tensors = named_tensors(run.agent.loss).items()
        self.found = {k: x.detach().clone() for k, x in tensors if k.startswith("critic_params")}


@dataclass(frozen=True, kw_only=True)
class Renamed(SACConfig):
    algorithm = "renamed"


@pytest.mark.parametrize("kind", ["td3", Renamed])
def test_a_relative_of_sac_starts_from_its_critics(kind, earlier, tmp_path):
    result = tdrl.train(kind, init=earlier, run_dir=tmp_path, observers=[seen := Critics()], **TINY)
    stored = read_checkpoint(Path(earlier, "checkpoints", "latest.safetensors"))["learner"]["loss"]
    assert (result.config["critic_hidden"], result.config["critics"]) == ([6, 5], 3)
    assert seen.found and all(x.equal(stored[name]) for name, x in seen.found.items())
