"""A program written against commit 271892d keeps working: its names, arguments and flags."""

import importlib
import json

import griffe
import pytest

from tdrl.algorithms import config_class
from tdrl.cli.flags import read_settings
from tests.helpers import ROOT
from tests.released.snapshot import derives, flags_of_commands, load_package, rebuild

RELEASED = json.loads((ROOT / "tests" / "stored" / "v1" / "api.json").read_text())
_NO_BREAK = {
    griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT,
    griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE,
    # Griffe compares where bases are defined, and they may move. The test below asks Python.
    griffe.BreakageKind.CLASS_REMOVED_BASE,
}


def breaks(names, package):
    released = rebuild("tdrl", names)
    collection = griffe.ModulesCollection()
    collection.set_member("tdrl", released)
    found = (b for b in griffe.find_breaking_changes(released, package) if b.kind not in _NO_BREAK)
    return sorted(
        {
            f"{b.obj.path}: {b.kind.value} {getattr(b.old_value or b.new_value, 'name', '')}"
            for b in found
        }
    )


@pytest.fixture(scope="module")
def package():
    return load_package()


def test_no_name_or_parameter_is_lost(package):
    found = breaks(RELEASED["names"], package)
    assert not found, "\n".join(["Leave a forward, such as `import New as Old`:", *found])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"gone": {}}, "tdrl.gone: Public object was removed"),
        ({"errors": {"TdrlError": {"(bases)": [], "gone": "(self)"}}}, "TdrlError.gone"),
        ({"errors": {"suggest": "(word known :gone=)"}}, "Parameter was removed gone"),
        ({"errors": {"suggest": "(known word)"}}, "parameter was moved"),
        ({"errors": {"suggest": "(word)"}}, "added as required known"),
        ({"training": {"settings": {"flag": "(old)"}}}, "Parameter was removed old"),
    ],
)
def test_a_loss_would_be_noticed(package, names, message):
    assert message in "\n".join(breaks(names, package))


def test_every_name_imports_and_every_class_keeps_its_bases():
    def check(path, members):
        module = importlib.import_module(path)
        for name, record in members.items():
            if isinstance(record, dict) and "(bases)" not in record:
                check(f"{path}.{name}", record)
                continue
            assert hasattr(module, name), f"{path}.{name} cannot be imported"
            for base in record["(bases)"] if isinstance(record, dict) else ():
                assert derives(f"{path}:{name}", base), f"{path}.{name} is no longer a {base}"

    check("tdrl", RELEASED["names"])


def test_every_command_keeps_its_flags():
    present = flags_of_commands()
    for command, flags in RELEASED["commands"].items():
        assert flags.items() <= present[command].items(), command


@pytest.mark.parametrize("dash", "-_")
@pytest.mark.parametrize("algorithm", RELEASED["settings"])
def test_every_algorithm_keeps_its_flags(algorithm, dash):
    words, meant = [], {}
    for name, value in RELEASED["settings"][algorithm].items():
        spelt = name.replace("_", dash)
        if isinstance(value, bool):
            words += [f"--{spelt}" if value else f"--no{dash}{spelt}"]
        else:
            values = value if isinstance(value, list | dict) else [value]
            words += [f"--{spelt}", *map(str, values)]
        meant[name] = tuple(value) if isinstance(value, list) else value
    words += ["--seeds", "2", "--jobs", "3"]
    given = read_settings(config_class(algorithm), words, "tdrl", {})
    assert given == meant | {"seeds": 2, "jobs": 3}
