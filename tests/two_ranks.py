"""Under torchrun: compare averaged updates with one learner's, then train and resume."""

import sys
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector

from tdrl import TracedLearner
from tdrl.learners.team import Team
from tdrl.objectives import PPOLoss
from tdrl.training.checkpoint import read_checkpoint
from tests.algorithms.test_on_policy import networks, sampled, trust_region
from tests.helpers import resume, small_run


def updated(mode, rows):
    torch.manual_seed(0)
    actor, critic = networks()
    batch = sampled(actor)[rows]
    if mode == "trust region":
        trust_region(actor, critic, cg_steps=3).step(batch)
    else:
        loss = PPOLoss(actor, critic)
        # With a large eps the step shows the gradient's size, and not only its sign.
        optimizer = torch.optim.Adam(loss.parameters(), 0.1, eps=1)
        learner = TracedLearner(loss, optimizer, mode=mode, max_grad_norm=5)
        learner.update(batch)
        assert learner.mode == mode
    return parameters_to_vector([*actor.parameters(), *critic.parameters()])


modes = ["eager", "traced", "trust region", *sys.argv[2:]]
alone = [updated(mode, slice(None)) for mode in modes]
with Team.joined() as team:
    for mode, expected in zip(modes, alone, strict=True):
        torch.testing.assert_close(updated(mode, slice(team.rank, None, 2)), expected)
    print("equals one learner")
    root, common = Path(sys.argv[1]), {"env": "tests.toys:CostlyReach", "steps_per_batch": 10}
    small_run("sac-lag", root / "sac-lag", steps=240, warmup=80, cost_limit=1, **common)
    resume("sac-lag", root / "sac-lag", steps=480)
    small_run("trpo", root / "trpo", steps=480, num_envs=4, record=True, **common)
    job = {"resume_if_exists": True, "stop_at_return": -1e9, "eval_every": 80, "num_envs": 4}
    for steps in (400, 400, 480):  # only rank 0 evaluates, and all must know of the end
        done = small_run("a2c", root / "job", steps=steps, learner="eager", **job, **common)
        assert read_checkpoint(done / "checkpoints" / "latest.safetensors")["run"]["step"] == 80
