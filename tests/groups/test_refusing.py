"""What every run of a group would refuse is refused once."""

import pytest

from tdrl.cli import main


def test_a_refusal_that_only_the_runs_find_is_given_once(tmp_path, capsys):
    flags = ["--env", "Pendulum-v1", "--her", "--seeds", "2", "--run-dir", str(tmp_path)]
    with pytest.raises(SystemExit):
        main(["train", "sac", *flags])
    text = "".join(capsys.readouterr())
    assert text.count("--her needs an env") == 1 and "--resume" not in text
    assert not any(tmp_path.iterdir())
