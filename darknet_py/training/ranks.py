"""Training as one rank of an MPI job: sharing out subdivisions, and failing together."""

import contextlib
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator

from darknet_py.formats.cfg import Section
from darknet_py.support.errors import DarknetError, remark
from darknet_py.support.team import ALONE, MpiTeam, Team, launched_ranks


@contextlib.contextmanager
def joined_team() -> Iterator[Team]:
    """A rank that fails gives its message and ends the job, since the others would wait for it for ever."""
    if launched_ranks() == 1:
        yield ALONE
        return
    team = MpiTeam()
    if not team.leads:
        logging.getLogger("darknet_py").disabled = True
    try:
        yield team
    except (Exception, KeyboardInterrupt) as error:
        time.sleep(0 if team.leads else 4)  # a fault that all ranks meet is reported once, by the leader
        expected = isinstance(error, DarknetError | OSError | MemoryError | KeyboardInterrupt)
        with contextlib.suppress(OSError):
            fault = str(error) or repr(error) if expected else traceback.format_exc()
            print(f"Error on rank {team.rank}: {fault}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # for the launcher to pass it on
        team.abort(1)
        os._exit(1)  # MPICH can return before its launcher has acted


def share_subdivisions(net: Section, team: Team) -> None:
    batch, asked = net.integer("batch", 1, low=1), net.integer("subdivisions", 1, low=1)
    if batch < team.size:
        raise net.fault("batch", f"{team.size} ranks need an image each. Raise it, or use fewer ranks.")
    if asked < team.size:
        counts = [count for count in range(team.size, batch + 1) if batch % count == 0]
        raised = next((count for count in counts if count % team.size == 0), counts[0])
        net.change(subdivisions=raised)
        remark(
            f"Raised subdivisions from {asked} to {raised} for {team.size} ranks: batch norm now sees "
            f"{batch // raised} images at a time."
        )
    elif asked % team.size:
        remark(f"{asked} subdivisions do not divide among {team.size} ranks, so some ranks will wait for others.")
