"""Exiting with a message in place of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tdrl.errors import TdrlError


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except TdrlError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        raise SystemExit(130) from None
