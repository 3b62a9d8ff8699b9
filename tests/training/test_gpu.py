"""Whole runs on a simulated GPU: no tensor is left behind, and a turn seldom waits for it."""

import json
import tempfile
from collections import Counter

import pytest

import tdrl
from tdrl.protocols import Observer
from tests.helpers import python, small_config

STEPS = 4  # of each env in a turn
SHARED = {"env": "Pendulum-v1", "num_envs": 2, "steps_per_batch": STEPS, "eval_episodes": 0}
RUNS = {
    "sac": {"steps": 48, "warmup": 24, "updates_per_step": 0.25},
    "ppo": {"steps": 24, "epochs": 2, "batch_size": 4, "recurrent": "gru", "sequence_length": 2},
}


class Counting(Observer):
    """Keeps what the last turn waited for, and tries the learner's programs for a CUDA graph."""

    def __init__(self, waits):
        self.waits, self.found = waits, {}

    def on_batch(self, run, batch):
        self.found["acting"] = self.taken()

    def on_step(self, run):
        self.found["learning"] = self.taken()
        learner = getattr(run.agent.learner, "learner", run.agent.learner)
        for program in learner._trace.programs if learner._trace else ():
            with program.undone():
                self.waits.clear()
                program.run()
                self.found["program"] = self.taken()
            self.waits.clear()
            self.found["devices"] = sorted({block.device.type for block in program._blocks})

    def taken(self):
        counts = Counter()
        for (kind, _), count in self.waits.items():
            counts[kind] += count
        self.waits.clear()
        return counts


def simulate():
    from tests import simulated_gpu

    found = {}
    for algorithm, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            places = {"run_dir": folder, "device": simulated_gpu.NAME, "learner": "traced"}
            observer = Counting(simulated_gpu.waits)
            tdrl.train(small_config(algorithm, **SHARED | settings | places), observers=[observer])
            found[algorithm] = observer.found
    with tempfile.TemporaryDirectory() as folder:
        buffer = tdrl.EpisodicBuffer(folder, 10, device=simulated_gpu.NAME, prefetch=1)
        found["buffer"] = str(buffer._reader.reading.device)
    print(json.dumps(found))


@pytest.mark.slow
def test_a_turn_waits_for_each_steps_action_and_for_each_blocks_losses():
    code = "from tests.training.test_gpu import simulate; simulate()"
    found = json.loads(python("-c", code)[0].splitlines()[-1])
    sac, ppo = found["sac"], found["ppo"]
    assert sac["acting"]["read"] == STEPS and sac["learning"]["read"] == 1
    assert sac["learning"].get("send", 0) <= 2  # the new mean and scale of observations
    assert ppo["acting"]["read"] == STEPS * 4  # with the sample, its chance and the state
    assert ppo["learning"]["read"] <= 1 + 2 * 2  # the rollout, and each pass's values and losses
    for run in sac, ppo:  # or a CUDA graph could not capture the update
        assert run["program"] == {} and run["devices"] == ["cudasim"]
    assert found["buffer"] == "cudasim:0"  # for its thread, in which the current GPU is another
