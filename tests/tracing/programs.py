"""Programs straight from a function, without a rehearsal's checks."""

import torch

from tdrl.tracing.memory import Scratch
from tdrl.tracing.program import Program
from tdrl.tracing.rewrites import REWRITES
from tdrl.tracing.tape import Recorder

CPU = torch.device("cpu")


def program_of(step, compiled=True):
    tape = Recorder(REWRITES if compiled else {}, CPU).record(step)
    return Program(tape, CPU, compiled, Scratch())
