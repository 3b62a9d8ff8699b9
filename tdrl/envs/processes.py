"""An episode stream in a process of its own, for envs that are slow to step."""

import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from tdrl import system
from tdrl.children import Family
from tdrl.envs.episodes import EpisodeStream
from tdrl.errors import EnvError, TdrlError
from tdrl.files import tree_from_bytes, tree_to_bytes
from tdrl.spaces import Spaces

_SECONDS_TO_CLOSE = 5


class RemoteStream:
    """Stands in for the `EpisodeStream` that `build` makes in a forked process."""

    def __init__(self, build: Callable[[], EpisodeStream], spaces: Spaces) -> None:
        if not (here := system.current()).posix:
            raise EnvError(
                f"--subprocess-envs needs fork, which {here.name} lacks. Leave it out, or use "
                "--workers with --broker."
            )
        context = multiprocessing.get_context("fork")
        self.spaces, self._pending = spaces, False
        self._episode = -1
        self._asked_at: float | None = None
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(build, theirs, self._pipe), daemon=True
        )
        family = Family()
        with family.forking():
            self._process.start()
        theirs.close()
        # At exit multiprocessing runs this, and only then waits for a child that ignores SIGTERM.
        self._kill = Finalize(self, _kill, (self._process, family), exitpriority=0)

    def prepare(self, action: np.ndarray) -> None:
        """Send the action, so that the process steps while others get theirs."""
        self._send("step", torch.from_numpy(np.array(action)))

    def step(self, action: np.ndarray) -> tuple[Any, bool, bool]:
        """Wait for the step that `prepare` began. Return reward, terminated and truncated."""
        reward, terminated, truncated = self._receive()
        return np.array(reward) if self.spaces.agents else reward, terminated, truncated

    def reset(self) -> None:
        """Start the next episode."""
        self._call("reset")

    def reseed(self, seed: int) -> None:
        """Make the next `reset` start the first episode of `seed`."""
        self._call("reseed", seed)

    def snapshot(self) -> Any:
        """Return the episode in progress, or only its number if the process has died."""
        try:
            return self._call("snapshot")
        except EnvError:  # its process is dead, and the run must still be able to save
            return {"episode": self._episode}

    def replay(self, snapshot: dict[str, Any]) -> Any:
        """Repeat the snapshot's episode, and tell whether it led to the same place."""
        return "actions" in snapshot and self._call("replay", snapshot)

    def skip(self, snapshot: dict[str, Any]) -> None:
        """Start the episode after the snapshot's."""
        self._call("skip", snapshot)

    def close(self) -> None:
        """Close the env. Its process is killed if that, or an unanswered call, takes 5 seconds."""
        asked = self._asked_at
        try:
            if not asked or self._pipe.poll(max(asked + _SECONDS_TO_CLOSE - time.monotonic(), 0)):
                self._send("close")
                self._process.join(_SECONDS_TO_CLOSE)
        finally:
            self._asked_at = None
            self._kill()
        self._process.join()
        self._pipe.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        self._send(method, *arguments)
        return self._receive()

    def _send(self, method: str, *arguments: Any) -> None:
        if self._pending:  # another env failed before this one's step was read
            with suppress(EnvError):
                self._receive()
        with suppress(OSError):  # the next read says so
            self._pipe.send_bytes(tree_to_bytes({"method": method, "arguments": arguments}, {}))
        self._pending, self._asked_at = True, time.monotonic()

    def _receive(self) -> Any:
        self._pending = False
        try:
            reply = tree_from_bytes(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise EnvError("An env's process has died.") from None
        self._asked_at = None
        if "error" in reply:
            raise EnvError(reply["error"])
        self.entries = {key: value.numpy() for key, value in reply["entries"].items()}
        self.cost, self.frames = np.array(reply["cost"], np.float32), reply["frames"]
        self._episode, self.final_info = reply["episode"], dict(reply["info"])
        return reply["result"]


def _kill(process: Any, family: Family) -> None:
    process.kill()
    family.end()


def _serve(build: Callable[[], EpisodeStream], pipe: Any, parents_end: Any) -> None:
    parents_end.close()
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent still needs a snapshot
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    stream, method = None, ""
    with suppress(EOFError, OSError):
        while method != "close":
            request = tree_from_bytes(pipe.recv_bytes())
            method, arguments = request["method"], request["arguments"]
            try:
                stream = stream or build()
                stream.seeds_globals = True  # all forks would draw the same numbers otherwise
                if method == "step":
                    reward, *flags = stream.step(arguments[0].numpy())
                    result = [np.asarray(reward).tolist(), *map(bool, flags)]
                else:
                    result = getattr(stream, method)(*arguments)
                entries = {key: torch.from_numpy(value) for key, value in stream.entries.items()}
                reply = {"entries": entries, "cost": stream.cost.tolist(), "frames": stream.frames}
                reply |= {"result": result, "episode": stream.episode}
                reply["info"] = list(stream.final_info.items())
            except Exception as error:
                reply = {
                    "error": str(error) if isinstance(error, TdrlError) else traceback.format_exc()
                }
            pipe.send_bytes(tree_to_bytes(reply, {}))
