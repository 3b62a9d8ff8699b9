import ctypes
import os
import shutil

import pytest

from tdrl.tracing.toolchain import CompileError, _library


def answer(number):
    return _library(f'extern "C" int answer() {{ return {number}; }}', ()).answer()


@pytest.mark.parametrize("opened", ["folder", "file"])
def test_what_others_could_have_written_is_not_loaded(tmp_path, monkeypatch, opened):
    monkeypatch.setattr("tdrl.tracing.toolchain._text", lambda _: "")
    umask = os.umask(0o002)
    try:
        for number in (1, 2):
            monkeypatch.setenv("TDRL_CACHE", str(tmp_path / str(number)))
            assert answer(number) == number
    finally:
        os.umask(umask)
    (ours,), (theirs,) = (list(tmp_path.glob(f"{number}/*.so")) for number in (1, 2))
    assert ours.stat().st_mode & 0o777 == ours.parent.stat().st_mode & 0o777 == 0o700
    (cache := tmp_path / "cache").mkdir(0o700)
    for suffix in (".so", ".sha256"):
        shutil.copy(theirs.with_suffix(suffix), (cache / ours.name).with_suffix(suffix))
    assert ctypes.CDLL(str(theirs)).answer() == 2
    (cache if opened == "folder" else cache / ours.name).chmod(0o775)
    monkeypatch.setenv("TDRL_CACHE", str(cache))
    assert answer(1) == 1 and cache.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_is_shared_on_purpose_is_left_alone(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("TDRL_CACHE", str(tmp_path))
    with pytest.raises(CompileError, match="set TDRL_CACHE"):
        answer(1)
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777 and not list(tmp_path.iterdir())
