import torch
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, TransformedEnv

from tdrl import make_env
from tdrl.internals import envs


def test_unchecked_tensordicts():
    steps = envs.unchecked_tensordict({"a": torch.ones(2)}, torch.Size([2]))
    envs.set_unchecked(steps, "b", torch.zeros(2))
    assert steps[0].to_dict() == {"a": 1, "b": 0}, "TensorDict._new_unsafe or _set_str changed"


def test_the_inside_of_a_collector():
    collector = Collector(make_env("CartPole-v1"), frames_per_batch=3, total_frames=6)
    assert {"_exclude_private_keys", "_carrier_has_no_device"} <= vars(collector).keys(), (
        "Collector renamed the switches that skip_tidying sets"
    )
    last = next(iter(collector))["next", "observation"][-1]
    assert envs.carrier_of(collector)["observation"].equal(last), "Collector._carrier changed"
    counters = envs.counters_of(collector)
    assert counters["frames"] == 3, "Collector._frames changed"
    envs.set_counters(collector, counters | {"frames": 6})
    assert list(collector) == [], "Collector no longer counts in _frames"


def test_the_inside_of_a_wrapper():
    env = GymEnv("CartPole-v1")
    assert envs.wrapped_env(env).spec.id == "CartPole-v1", "GymEnv._env changed"
    assert not envs.hides_final_observations(env)
    env._torchrl_native_autoreset = True
    assert envs.hides_final_observations(TransformedEnv(env)), "TorchRL renamed native autoreset"


def test_a_collector_goes_through_a_lazy_carrier():
    class Lazy(envs.LazyCarrier, Collector):
        def make_carrier(self):
            return self.env.reset().set("observation", torch.ones(4))

    options = {"return_same_td": True, "track_traj_ids": False}
    collector = Lazy(make_env("CartPole-v1"), frames_per_batch=3, **options)
    collector.drop_carrier(5)
    batch = next(iter(collector))
    assert batch["observation"][0].tolist() == [1] * 4, "Collector._carrier changed"
    assert envs.empty_batch_of(collector) is batch, "Collector._final_rollout changed"
    collector.shutdown()
    assert envs.carrier_of(collector) is None
