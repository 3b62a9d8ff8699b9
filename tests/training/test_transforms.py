"""A collector's transforms, which evaluation has to have too."""

from functools import partial

import pytest
import torch
from torchrl import envs
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import DMControlEnv, GymEnv, SerialEnv, TransformedEnv

import tdrl
from tdrl.modules import Explorer, OrnsteinUhlenbeckNoise
from tdrl.training import Run, train_off_policy
from tests.helpers import metrics
from tests.training.test_stock_parts import DRIFT, Watching, config_for, plain_policy, stock_run


class Doubled(envs.Transform):
    def _call(self, entries):
        return entries.set("observation", 2 * entries["observation"])


def pendulum(*transforms):
    env = GymEnv("Pendulum-v1", max_episode_steps=10)
    return TransformedEnv(env, envs.Compose(*transforms))


def scaled():
    return pendulum(envs.ObservationNorm(1.0, 2.0, ["observation"]))


def joined(sort):
    keys = ["position", "velocity"] if sort else ["velocity", "position"]
    transforms = envs.CatTensors(keys, "observation", sort=False), envs.DoubleToFloat()
    return TransformedEnv(DMControlEnv("cartpole", "balance"), envs.Compose(*transforms))


@pytest.mark.parametrize(
    ("make_env", "env", "name"),
    [
        (scaled, "Pendulum-v1", "ObservationNorm"),
        (scaled, pendulum, "ObservationNorm"),
        (partial(SerialEnv, 2, scaled), "Pendulum-v1", "ObservationNorm"),
        (lambda: pendulum(envs.FrameSkipTransform(2)), "Pendulum-v1", "FrameSkipTransform"),
        (lambda: pendulum(Doubled()), "Pendulum-v1", "Doubled"),
        (partial(joined, sort=False), "cartpole-balance", "CatTensors"),
    ],
)
def test_a_transform_that_evaluation_lacks_is_refused(make_env, env, name, tmp_path):
    with pytest.raises(tdrl.TdrlError, match=f"lack the collector's {name}"):
        stock_run(tmp_path / "run", make_env=make_env, env=env, steps=20)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("make_env", "env"),
    [
        (scaled, scaled),
        (lambda: pendulum(envs.DoubleToFloat(), envs.RewardScaling(0, 2)), "Pendulum-v1"),
        (partial(joined, sort=True), "cartpole-balance"),
    ],
)
def test_transforms_that_it_has_or_does_not_need_are_taken(make_env, env, tmp_path):
    stock_run(tmp_path, make_env=make_env, env=env, steps=20, max_episode_steps=10)
    assert metrics(tmp_path)[-1]["eval/length"] == 10


@pytest.mark.slow
def test_each_worker_of_a_multi_sync_collector_has_noise_of_its_own(tmp_path):
    with Run(config_for(tmp_path, steps=40)) as run:
        explorer = Explorer(plain_policy(run), OrnsteinUhlenbeckNoise((1, 1)))
        members = [partial(tdrl.make_env, DRIFT["env"], seed, num_envs=1) for seed in (1, 2)]
        source = MultiSyncCollector(members, explorer, frames_per_batch=20, cat_results="stack")
        source.set_seed(0)
        buffer = run.open_buffer(999)
        train_off_policy(run, source, buffer, Watching(), explorer, warmup=0, batch_size=2)
        noise = torch.cat(source.get_distant_attr("policy.strategy.noise"))
    assert noise.all() and noise[0] != noise[1]
