import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Distribution

from tdrl.errors import log, quiet
from tdrl.global_state import shared_context, without_warnings
from tdrl.internals.compiler import validates_distributions
from tdrl.modules.saving.graphs import GraphError, export_graph
from tdrl.tracing.tape import Recorder


def overlap(call):
    """Call `call(pause)` in two threads. The second reaches `pause` last, and leaves it last."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def pause(reached, awaited):
        reached.set()
        assert awaited.wait(60)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, lambda: pause(first_in, second_in))
        assert first_in.wait(60)
        second = pool.submit(call, lambda: pause(second_in, first_out))
        first.result()
        first_out.set()
        second.result()


def state():
    return logging.root.manager.disable, list(warnings.filters), sys.stderr


@given(st.permutations([0, 0, 1, 1, 2, 2, 3, 3]))
def test_a_shared_change_lasts_while_anyone_is_inside(turns):
    made = []

    @shared_context
    def change():
        made.append(True)
        yield
        made.pop()

    inside = {}
    for user in turns:
        if user in inside:
            inside.pop(user).close()
        else:
            inside.setdefault(user, ExitStack()).enter_context(change())
        assert len(made) == bool(inside)


def test_an_error_undoes_a_shared_change():
    before = state()
    with pytest.raises(ZeroDivisionError), quiet():
        raise ZeroDivisionError
    assert state() == before


@pytest.mark.parametrize("context", [quiet, without_warnings])
def test_threads_that_overlap_are_silent_to_the_end_and_no_longer(context, recwarn, caplog):
    def call(pause):
        with context():
            pause()
            warnings.warn("inside", stacklevel=1)

    overlap(call)
    warnings.warn("after", stacklevel=1)
    log.warning("a notice")
    assert [str(warning.message) for warning in recwarn] == ["after"]
    assert caplog.messages == ["a notice"]


def test_exports_that_overlap_give_stderr_back(monkeypatch):
    def export(pause, *_, **__):
        pause()
        raise RuntimeError("refused")

    def call(pause):
        with pytest.raises(GraphError, match="refused"):
            export_graph(pause, [torch.zeros(1)])

    monkeypatch.setattr(torch.export, "export", export)
    before = state()
    overlap(call)
    assert state() == before


def test_recordings_that_overlap_leave_distributions_validated(request):
    before = validates_distributions()
    request.addfinalizer(lambda: Distribution.set_default_validate_args(before))
    Distribution.set_default_validate_args(True)
    overlap(lambda pause: Recorder({}, torch.device("cpu")).record(lambda: pause() or []))
    assert validates_distributions()


_ENDING = """
import atexit, gc, sys
atexit.register(lambda: print(gc.get_freeze_count() > 10_000))  # runs after the command's own
from tdrl.global_state import importing, own_the_process
own_the_process()
with importing():
    from tdrl.importing import import_module
if sys.argv[1:]:
    import_module("logbook")
with importing():  # as before a run's curves are drawn
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_module", [False, True])
def test_the_command_skips_the_last_collections_unless_the_users_code_needs_them(
    tmp_path, own_module
):
    (tmp_path / "logbook.py").write_text(
        "import gymnasium\n"
        "file = open('log', 'w'); file.write('kept')\n"
        "gymnasium.register('Logged-v0', lambda: file)\n"
    )
    command = [sys.executable, "-c", _ENDING, *["own"][:own_module]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str(not own_module)
    assert not own_module or (tmp_path / "log").read_text() == "kept"
