"""A member of a batch in a process of its own, for envs that are slow to step."""

import io
import json
import math
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partialmethod
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from tdrl import system
from tdrl.children import Family
from tdrl.envs.batches.member import Member, UnfitError
from tdrl.envs.engine.episodes import Arrays
from tdrl.envs.engine.info import REACHED, SUCCESS
from tdrl.errors import EnvError, TdrlError
from tdrl.spaces import Spaces

_SECONDS_TO_CLOSE = 5


class RemoteMember:
    """Stands in for the `Member` that `build` makes in a forked process.

    Of each frame's `info`, it has the keys `info` and those of success.
    """

    def __init__(self, build: Callable[[], Member], spaces: Spaces, info: Sequence[str]) -> None:
        if not (here := system.current()).posix:
            raise EnvError(
                f"--subprocess-envs needs fork, which {here.name} lacks. Leave it out, or use "
                "--workers with --broker."
            )
        context = multiprocessing.get_context("fork")
        self.spaces, self._pending = spaces, False
        self.entries: Arrays = {}
        self.info: dict[str, float] = {}
        self._asked_at: float | None = None
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(build, info, theirs, self._pipe), daemon=True
        )
        family = Family()
        with family.forking():
            self._process.start()
        theirs.close()
        # At exit multiprocessing runs this, and only then waits for a child that ignores SIGTERM.
        self._kill = Finalize(self, _kill, (self._process, family), exitpriority=0)

    def send_step(self, action: Any, observes: bool) -> None:
        """Send the action, so that the process steps while others get theirs."""
        self._send("step", list(action.values()) if self.spaces.agents else action, observes)

    def step(self, action: Any, observes: bool) -> Any:
        """Wait for the frame that `send_step` began, and return what `Member.step` does."""
        return self._receive()

    def read_info(self, key: str) -> float:
        return self.info.get(key, np.nan)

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

    begin = partialmethod(_call, "begin")
    load_start = partialmethod(_call, "load_start")

    def _send(self, method: str, *arguments: Any) -> None:
        if self._pending:  # another env failed before this one's step was read
            with suppress(EnvError, UnfitError):
                self._receive()
        with suppress(OSError):  # the next read says so
            self._pipe.send_bytes(_encode([method, arguments]))
        self._pending, self._asked_at = True, time.monotonic()

    def _receive(self) -> Any:
        self._pending = False
        try:
            reply = _decode(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise EnvError("An env's process has died.") from None
        self._asked_at = None
        if "error" in reply:
            raise (UnfitError if reply["is_unfit"] else EnvError)(reply["error"])
        self.entries, self.info = reply["entries"] or self.entries, reply["info"]
        return reply["result"]


def _kill(process: Any, family: Family) -> None:
    process.kill()
    family.end()


def _serve(build: Callable[[], Member], info: Sequence[str], pipe: Any, parents_end: Any) -> None:
    parents_end.close()
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent completes its batch first
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    member, method = None, ""
    with suppress(EOFError, OSError):
        while method != "close":
            method, arguments = _decode(pipe.recv_bytes())
            try:
                member = member or build()
                reply = _answer(member, method, arguments, info)
            except Exception as error:
                is_told = isinstance(error, TdrlError | UnfitError)
                text = str(error) if is_told else traceback.format_exc()
                reply = {"error": text, "is_unfit": isinstance(error, UnfitError)}
            pipe.send_bytes(_encode(reply))


def _answer(member: Member, method: str, arguments: list[Any], keys: Sequence[str]) -> Any:
    member.entries, info = {}, {}  # so that only new ones are sent
    if method == "step" and member.spaces.agents:
        arguments[0] = dict(zip(member.spaces.agents, arguments[0], strict=True))
    result = getattr(member, method)(*arguments)
    if method == "step":
        info = {key: member.read_info(key) for key in (*keys, SUCCESS)}
        with suppress(EnvError):  # it need not be a number
            info[REACHED] = member.read_info(REACHED)
    given = {key: value for key, value in info.items() if not math.isnan(value)}
    return {"result": result, "entries": member.entries, "info": given}


def _encode(message: Any) -> bytes:
    """A line of JSON, and then the bytes of its arrays. It is quick enough for every frame."""
    arrays = []

    def describe(value: Any) -> Any:
        array = value.numpy(force=True) if torch.is_tensor(value) else value
        arrays.append(array.tobytes())
        return {"": [array.dtype.str, array.shape, array.nbytes, array is not value]}

    return b"".join([json.dumps(message, default=describe).encode(), b"\n", *arrays])


def _decode(data: bytes) -> Any:
    source = io.BytesIO(data)

    def read_array(node: dict[str, Any]) -> Any:
        if "" not in node:
            return node
        dtype, shape, size, is_tensor = node[""]
        array = np.frombuffer(source.read(size), dtype).reshape(shape).copy()
        return torch.from_numpy(array) if is_tensor else array

    return json.loads(source.readline(), object_hook=read_array)
