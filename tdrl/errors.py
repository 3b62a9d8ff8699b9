"""The errors that a user can put right, and the channel for notices."""

import difflib
import importlib.util
import logging
from collections.abc import Iterable, Iterator

from tdrl.global_state import shared_context, without_warnings
from tdrl.secrecy import without_secrets


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


log = logging.getLogger("tdrl")
log.addFilter(_hide_secrets)


class TdrlError(Exception):
    """A problem whose message names the cause and the remedy; shown without a traceback."""


class EnvError(TdrlError):
    """An env cannot be built, or returned something unusable."""


class StorageError(TdrlError):
    """A buffer, checkpoint or policy file cannot be read or written."""


class DivergedError(TdrlError):
    """A loss term or a weight is no longer finite."""


class BrokerError(TdrlError):
    """The broker, the learner or the workers cannot be reached, or do not match."""


class RankError(TdrlError):
    """Another of a run's learners is gone."""


class MessageError(TdrlError):
    """Data cannot be sent, or what was received is not what it should be."""


def require_package(package: str, purpose: str, install: str | None = None) -> None:
    """Refuse `purpose` if `package` is missing. `install` is its name for pip, if that differs."""
    if importlib.util.find_spec(package) is None:
        raise TdrlError(
            f"{purpose} needs a package that is missing: pip install {install or package}"
        )


@shared_context
def quiet() -> Iterator[None]:
    """Silence warnings and notices, such as those of torch's exporters, inside the context."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with without_warnings():
            yield
    finally:
        logging.disable(level)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the entries of `known` nearest to `word`, or "" if none is."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=3, cutoff=0.5)
    return f" Did you mean {', '.join(by_lower[name] for name in nearest)}?" if nearest else ""


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
