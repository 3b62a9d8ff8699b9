"""Exiting with a message in place of a traceback."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tdrl.errors import TdrlError, without_passwords


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TdrlError(f"{message}. `{self.prog} --help` lists the arguments.")


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except TdrlError as error:
        print(without_passwords(f"error: {error}"), file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        raise SystemExit(130) from None
