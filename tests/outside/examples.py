"""The examples of docs/extending.md, each as the file that a reader would save."""

import importlib
import re
import shlex
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.helpers import ROOT

_PAGE = (ROOT / "docs" / "extending.md").read_text()
_BLOCKS = re.findall(r"```python\n# (\w+)\.py\n(.*?)```\s*```bash\n(.*?)```", _PAGE, re.DOTALL)
SOURCES = {name: source for name, source, _ in _BLOCKS}
COMMANDS = {name: shlex.split(command) for name, _, command in _BLOCKS}


@cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    for name, source in SOURCES.items():
        Path(folder.name, f"{name}.py").write_text(source)
    sys.path.append(folder.name)
    return folder


def example(name):
    _folder()
    return importlib.import_module(name)
