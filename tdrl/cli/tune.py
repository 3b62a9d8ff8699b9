"""`tdrl tune`."""

from tdrl.cli.flags import OF_A_SEARCH
from tdrl.cli.train import Command, algorithm_command, take
from tdrl.groups.search.tuning import SearchOptions, search
from tdrl.groups.starting import GroupOptions


class _Tune(Command):
    flags = OF_A_SEARCH

    def start(self, given: dict[str, object]) -> None:
        options, budget = take(GroupOptions, given), take(SearchOptions, given)
        search(self.program, given, options, budget)


def tune_command(arguments: list[str]) -> None:
    """Run `tdrl tune`. Without ALGO, the search that is resumed or the config file names it."""
    algorithm_command(_Tune, "tune", arguments)
