"""Forwards to `tdrl.loops.off_policy`."""

from tdrl.loops.off_policy import Learner, Replay, Schedule, check_room, train_off_policy

__all__ = ["Learner", "Replay", "Schedule", "check_room", "train_off_policy"]
