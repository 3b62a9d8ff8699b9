"""Whole runs with images, memory and agents: the compiled mode against the eager one."""

import shutil

import pytest
from torch.testing import assert_close

from tdrl import load_policy
from tdrl.learners import TracedLearner
from tests.helpers import small_run

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
OFF_POLICY = {"steps": 60, "warmup": 40, "num_envs": 2, "overlap": False, "updates_per_step": 0.25}
OFF_POLICY |= {"precision": "float32"}
ON_POLICY = {"steps": 64, "num_envs": 2, "steps_per_batch": 16, "epochs": 2, "batch_size": 16}
IMAGES = {"env_kwargs": {"view": "both", "action": "discrete"}, "steps_per_batch": 5}
MEMORY = {"recurrent": "gru", "memory_size": 4, "sequence_length": 2}
CASES = {
    "images": ("dqn", "tests.own_envs:Guess", OFF_POLICY | IMAGES | {"image_shift": 1}),
    "memory": ("sac", "tests.toys:Reach", OFF_POLICY | MEMORY | {"burn_in": 1}),
    "agents": ("sac", "tests.own_envs:Team", OFF_POLICY),
    "ppo": ("ppo", "tests.toys:Reach", ON_POLICY),
    "discrete ppo with memory": ("ppo", "tests.toys:DiscreteReach", ON_POLICY | MEMORY),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_compiled_run_ends_where_an_eager_one_does(case, tmp_path, monkeypatch):
    algorithm, env, settings = CASES[case]
    modes, update_many = [], TracedLearner.update_many

    def noting_the_mode(learner, batches):
        for group in learner.optimizer.param_groups:  # or Adam magnifies the rounding near 0
            group["eps"] = 1e-4
        metrics = update_many(learner, batches)
        modes.append(learner.explain().splitlines()[0])
        return metrics

    monkeypatch.setattr(TracedLearner, "update_many", noting_the_mode)
    weights = {}
    for mode in "compiled", "eager":
        modes.clear()
        path = small_run(algorithm, tmp_path / mode, env=env, learner=mode, **settings)
        assert len(modes) > 1 and set(modes) == {f"Mode: {mode}."}
        weights[mode] = load_policy(path).state_dict()
    assert_close(*weights.values(), rtol=1e-3, atol=2e-5)
