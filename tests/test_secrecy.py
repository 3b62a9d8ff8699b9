"""No secret lands in a file, a log or a command line."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import psutil
import pytest

import tdrl
from tdrl.buffers import DataOrigin, EpisodicBuffer
from tdrl.buffers.storage.manifest import Manifest
from tdrl.cli import main
from tdrl.collectors import RabbitMQCollector
from tdrl.config.origin import Origin
from tdrl.observers.provenance import SourceKeeper
from tdrl.secrecy import HIDDEN, hidden, hidden_words, without_paths, without_secrets
from tests.distributed import explorer, url_of, wait_until
from tests.helpers import python, small_flags, start_python
from tests.toys import Reach

KEY = "hunter2hunter2"
KWARGS = {"api_token": KEY, "link": {"url": f"opc.tcp://me:{KEY}@plant/1", "port": 1}}
FLAGS = ["--env-kwargs", f"api_token={KEY}", f"link={json.dumps(KWARGS['link'])}"]
TINY = {"steps": 10, "warmup": 10**6, "num_envs": 1, "eval_episodes": 1, "learner": "eager"}
TINY |= {"env": f"{__name__}:plant"}


def plant(size=0, **kwargs):
    """It needs its secrets, and no process of its run may show them."""
    assert kwargs == KWARGS
    family = [psutil.Process(), psutil.Process().parent()]
    assert not any(KEY in word for process in family for word in process.cmdline())
    return Reach()


def filmed(password, render_mode=None):
    assert password == KEY
    return gymnasium.make("Pendulum-v1", render_mode=render_mode)


def failing(api_token):
    raise OSError(f"{api_token} was not accepted")


def leaks(folder):
    return [
        file for file in folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
    ]


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        *(
            ({name: "abc"}, {name: HIDDEN})
            for name in ("token", "apiKey", "API_KEY", "db_password", "client_secret", "auth")
        ),
        ({"password": 1234}, {"password": HIDDEN}),
        ({"openai_key": "sk-4f9a"}, {"openai_key": HIDDEN}),
        ({"credentials": ["me", "abc"]}, {"credentials": HIDDEN}),
        ({"a": [{"Authorization": "abc"}]}, {"a": [{"Authorization": HIDDEN}]}),
        ("postgres://me:p@s/s@host/db", f"postgres://me:{HIDDEN}@host/db"),
        ("redis://:abc@host", f"redis://:{HIDDEN}@host"),
        ("https://host/?n=1&access_token=abc&m=2", f"https://host/?n=1&access_token={HIDDEN}&m=2"),
        ({"pw": "abc", "mqtt_psk": "abc"}, {"pw": HIDDEN, "mqtt_psk": HIDDEN}),
        (["sim", "--token", "abc", "--port", "80"], ["sim", "--token", HIDDEN, "--port", "80"]),
        (
            f"https://{'a1' * 15}@host/x?sv=1&sig=a%2Bb",
            f"https://{HIDDEN}@host/x?sv=1&sig={HIDDEN}",
        ),
        ("Server=host;Pwd=abc;", f"Server=host;Pwd={HIDDEN};"),
        ("Authorization: Bearer abc", f"Authorization: {HIDDEN}"),
    ],
)
def test_secrets_are_known_by_name_or_place(value, stored):
    assert hidden(value) == stored == hidden(stored)


def test_other_arguments_stay():
    kwargs = {"goal_key": "desired_goal", "max_tokens": 100, "pad_token": 0, "eos_token": "</s>"}
    kwargs |= {"has_key": True, "token_file": "/run/token", "secret": 7, "tokenizer": "gpt2"}
    kwargs |= {"url": "http://host:80/a@b", "author": "me", "bypass": "on", "token": None}
    assert hidden(kwargs) == kwargs
    words = ["--env-kwargs", "use_token=true", "g=9.8", "--lr=1e-3", "--env", "boat:Boat"]
    assert hidden_words(words) == words
    assert without_paths({"a": ["/home/me/run", "runs/a"]})["a"][0].endswith("/run")


def test_command_lines_and_code_lose_their_secrets():
    words = ["--api-token", "a b", "--env-kwargs=token=a b", "pwd=a&b", '{"token": "a b"}']
    words += ["--token=a", "--broker", "amqp://me:a b@host"]
    assert hidden_words(words) == [
        *("--api-token", HIDDEN, f"--env-kwargs=token={HIDDEN}", f"pwd={HIDDEN}"),
        *(f'{{"token": "{HIDDEN}"}}', f"--token={HIDDEN}", "--broker", "amqp://me@host"),
    ]
    code = """TOKEN = "abc"\nf(kwargs={'api_key': 'abc'}, token=os.environ["TOKEN"], env="a:b")"""
    assert without_secrets(code) == code.replace("abc", HIDDEN)


def test_a_run_stores_no_secret_and_asks_for_it_again(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["tdrl", *FLAGS])
    run, flags = str(tmp_path / "run"), small_flags(**TINY)
    main(["train", "sac", *flags, *FLAGS, "size=3", "--run-dir", run, "--logger", "tensorboard"])
    for command in (
        ["train", "--resume", run, "--steps", "20"],
        ["eval", run, "--episodes", "1"],
        ["train", "--config", f"{run}/config.json", "--run-dir", f"{run}2"],
        ["train", "sac", *flags, "--buffer", run, "--init", run, "--run-dir", f"{run}3"],
    ):
        with pytest.raises(SystemExit):
            main(command)
        assert "again: --env-kwargs api_token=... link=..." in capsys.readouterr().err
        main([*command, *FLAGS])
    assert tdrl.Result(run).step == 20 and tdrl.Result(run).config["env_kwargs"]["size"] == 3
    main(["buffer", "export", run, str(tmp_path / "log.hdf5")])
    main(["report", run, "-o", str(tmp_path / "summary.jsonl")])
    assert leaks(tmp_path) == []


@pytest.mark.slow
def test_a_groups_runs_get_the_secret_and_show_it_nowhere(tmp_path, capsys):
    flags = small_flags(**TINY, run_dir=tmp_path / "group", seeds=2)
    out, err = python("-m", "tdrl", "train", "sac", *flags, *FLAGS)
    assert KEY not in out + err and leaks(tmp_path) == []
    assert [tdrl.Result(run).step for run in tmp_path.glob("group/*_seed?")] == [10, 10]
    with pytest.raises(SystemExit):
        main(["train", "--resume", str(tmp_path / "group")])
    assert "again: --env-kwargs api_token=... link=..." in capsys.readouterr().err


@pytest.mark.slow
def test_workers_get_the_secret_and_show_it_nowhere(rabbitmq, tmp_path):
    tdrl.train("sac", **TINY, env_kwargs=KWARGS, workers=2, video=False, run_dir=tmp_path)
    assert tdrl.Result(tmp_path).step >= 10 and leaks(tmp_path) == []


@pytest.mark.slow
def test_a_workers_forks_do_not_show_the_brokers_password(broker):
    worker = start_python("-m", "tdrl", "worker", "--broker", url_of(broker), "--processes", 2)
    try:
        wait_until(lambda: len(psutil.Process(worker.pid).children()) == 3)  # one is their guard
        family = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]
        assert not any(broker.address.password in str(each.cmdline()) for each in family)
        with RabbitMQCollector(
            "Pendulum-v1", explorer("Pendulum-v1"), broker=url_of(broker)
        ) as run:
            assert run.next().numel() == 50
    finally:
        worker.kill()
        worker.communicate()


@pytest.mark.slow
def test_the_renderer_gets_the_secret(tmp_path):
    settings = TINY | {"env": f"{__name__}:filmed", "max_episode_steps": 2, "video_format": "gif"}
    tdrl.train("sac", **settings, env_kwargs={"password": KEY}, run_dir=tmp_path)
    assert (tmp_path / "videos" / "final.gif").exists() and leaks(tmp_path) == []


def test_a_manifest_from_before_secrets_were_hidden_loses_them(tmp_path):
    EpisodicBuffer(tmp_path / "data", 10, origin=DataOrigin("plant:make", {})).close()
    stored = Manifest.read(tmp_path / "data").to_json()
    stored["origin"]["env_kwargs"] = {"api_token": KEY, "size": 3}
    kept = Manifest.from_json(stored).to_json()["origin"]["env_kwargs"]
    assert kept == {"api_token": HIDDEN, "size": 3}


def test_an_envs_error_does_not_repeat_its_secret(capsys):
    for env in (f"{__name__}:failing", "Pendulum-v1"):
        with pytest.raises(SystemExit):
            main(["train", "sac", "--env", env, "--env-kwargs", "api_token=first1", *FLAGS[1:2]])
        error = capsys.readouterr().err
        assert HIDDEN in error and KEY not in error


def test_only_imported_code_is_in_the_diff(tmp_path, monkeypatch):
    code, module = tmp_path / "code", type(sys)("imported")
    code.mkdir()
    files = [tmp_path / ".env", code / "unused.py", code / "imported.py"]
    for file in files:
        file.write_text("")
    for command in ("init -q", "add .", "-c user.name=x -c user.email=x commit -qm x"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    for file in files:
        file.write_text(f"changed = '{Path(file).name}'\napi_key = '{KEY}'\n")
    module.__file__ = str(files[-1])
    monkeypatch.setitem(sys.modules, "imported", module)
    monkeypatch.chdir(code)
    SourceKeeper(Origin()).on_start(SimpleNamespace(path=tmp_path, step=0))
    diff = (tmp_path / "source" / "uncommitted.diff").read_text()
    added = [line for line in diff.splitlines() if line.startswith("+") and line[1] != "+"]
    assert added == ["+changed = 'imported.py'", f"+api_key = '{HIDDEN}'"]
