"""The processes that train together: this one alone, or the ranks of an MPI job."""

import contextlib
import ctypes
import os
import sys
from typing import Any

from darknet_py.support.errors import DarknetError

# What MPICH, Intel MPI, Open MPI and Slurm's srun set to the number of ranks.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# A shell such as `srun -n 4 --pty bash` has them too, though it starts one process.
_TO_RUN_ALONE = "If this is the only process, as in an interactive shell of srun, set DARKNET_PY_ALONE=1."


def launched_ranks() -> int:
    if os.environ.get("DARKNET_PY_ALONE") == "1":
        return 1
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), 1)


class Team:
    """Of one."""

    rank, size, local_rank = 0, 1, 0
    reads_gpu_memory = False

    @property
    def leads(self) -> bool:
        """Only the leader prints and saves."""
        return self.rank == 0

    def shard(self, count: int) -> range:
        """This rank's part of `count` things. Ranks take them in order."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def gather[Item](self, item: Item) -> list[Item]:
        """Every rank's, in order, on every rank."""
        return [item]

    def add_up(self, buffer: Any) -> None:
        """Replaces float32 values by their sums over the ranks."""

    def abort(self, status: int) -> None:
        """Ends the other ranks."""


ALONE = Team()


class MpiTeam(Team):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            some_mpi = "Microsoft MPI" if sys.platform == "win32" else "`pip install mpich`"
            raise DarknetError(
                f"Started as one of {launched_ranks()} ranks, "
                f"but MPI cannot be loaded ({str(error).splitlines()[0]}), so "
                f"each would train alone. Install the `mpi` extra, and an MPI such as {some_mpi}. {_TO_RUN_ALONE}"
            ) from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()
        if self.size != launched_ranks():
            raise DarknetError(
                f"Started as one of {launched_ranks()} ranks, but MPI sees {self.size}. "
                "Use the launcher of the MPI that "
                f"mpi4py loads, or with srun, pick its --mpi plugin. {_TO_RUN_ALONE}"
            )
        host = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = host.Get_rank()
        # Ranks that may use the same cores share them. A launcher that binds ranks has done that already.
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        rivals = sum(bool(cores & theirs) for theirs in host.allgather(cores))
        os.environ.setdefault("DARKNET_PY_THREADS", str(max(1, len(cores) // rivals)))
        with contextlib.suppress(AttributeError, OSError):  # Open MPI and MPICH have this extension
            self.reads_gpu_memory = ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support() == 1

    def gather[Item](self, item: Item) -> list[Item]:
        return self._world.allgather(item)

    def add_up(self, buffer: Any) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, buffer)

    def abort(self, status: int) -> None:
        self._world.Abort(status)
