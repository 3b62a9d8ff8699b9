"""What code made a run of format version 1, which recorded only its command and its script."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdrl.config.origin import Code, Origin, is_ours

_SAC_RECIPE = "3e401b0b2b84b120"
"""The digest of that version's `recipes/sac_dmc.py`, whose runs equal those of `tdrl train sac`."""


def script_of(config: dict[str, Any]) -> str | None:
    """Return the file or module that Python was running, unless that was tdrl's own command."""
    command = config.get("command")
    words = [str(word) for word in command[:4]] if isinstance(command, list) else ["tdrl"]
    if any(Path(word).stem == "tdrl" for word in words):
        return None
    if "-m" in words[:-1]:
        return words[words.index("-m") + 1]
    return next((word for word in words if word.endswith(".py")), "an interactive session")


def guess_origin(folder: Path, config: dict[str, Any]) -> Origin:
    """Read the run's copy of its script, without running it, for signs of code of its own."""
    script = script_of(config) or ""
    is_file = script.endswith(".py")
    copy = folder / "source" / (Path(script).name if is_file else f"{script.split('.')[-1]}.py")
    try:
        nodes = list(ast.walk(ast.parse(copy.read_bytes())))
    except (OSError, ValueError, SyntaxError, RecursionError, MemoryError):
        return Origin()
    code = Code.of_script(copy)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    launches = [call for call in calls if _name(call.func) == "launch"]
    if code.digest == _SAC_RECIPE or not _has_own_code(nodes, calls):
        return Origin()
    launcher = (script,) if is_file else ("-m", script)
    return Origin(wiring=replace(code, file=script), launcher=launcher if launches else ())


def _has_own_code(nodes: list[ast.AST], calls: list[ast.Call]) -> bool:
    imported = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and not is_ours(node.module or "")
        for alias in node.names
    }
    bases = [base for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases]
    starts = [call for call in calls if _name(call.func) in ("launch", "train")]
    return (
        any(_name(base).endswith("Config") for base in bases)
        or any(_name(call.func) == "Run" for call in calls)
        or any(_name(argument) in imported for call in starts for argument in call.args)
        or any(k.arg in ("actor", "critic", "encoder") for call in starts for k in call.keywords)
    )


def _name(node: ast.AST) -> str:
    """The last name in `a.b`, `b[c]` or `b(c)`."""
    if isinstance(node, ast.Subscript | ast.Call):
        return _name(node.value if isinstance(node, ast.Subscript) else node.func)
    return getattr(node, "attr", None) or getattr(node, "id", "")
