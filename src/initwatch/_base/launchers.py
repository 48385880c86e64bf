"""The one table of launchers, and what their variables and stacks say about a process.

A launcher is anything that starts a job's processes: torchrun, mpiexec, srun, multiprocessing. To teach
initwatch another, add a row to LAUNCHERS. Every rank imports this module, so the patterns are plain strings,
compiled only where they are used.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence


class Launcher:
    """One row of the table. Not a namedtuple, which would add half a millisecond to every rank's import.

    rank, size, local_size: the variables for the rank, the world size and the number of ranks on this host.
    launch_ids: variables, separated by spaces, that tell one launch from another.
    programs:   its Python scripts and modules, which may find a rank's variables but are no rank. They are separated
                by spaces, and a final dot stands for any module of that package.
                One that is missing here is taken for a rank until its first worker appears.
    helpers:    a pattern for a frame, as "file:function", that only the launcher or its helper processes run.
                py-spy may print a file's name without its folders, hence `(^|folder/)`.
    spawner:    the same, for a process of the user's that waits for the ranks that it started.
    """

    def __init__(
        self,
        rank: str = "",
        size: str = "",
        local_size: str = "",
        *,
        launch_ids: str = "",
        programs: str = "",
        helpers: str = "",
        spawner: str = "",
    ) -> None:
        self.rank, self.size, self.local_size, self.launch_ids = rank, size, local_size, launch_ids
        self.programs, self.helpers, self.spawner = programs, helpers, spawner


# The innermost launcher comes first, because the first rank variable that is set wins: under `srun torchrun`
# all workers of a node share one SLURM_PROCID.
LAUNCHERS = (
    # torch. DeepSpeed, Accelerate and Ray Train set the same variables.
    Launcher(
        "RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        launch_ids="TORCHELASTIC_RUN_ID",
        programs="torchrun torch.distributed.run torch.distributed.launch ft_launcher",
        helpers=r"(^|server/)api\.py:_invoke_run|(^|launcher/)api\.py:launch_agent|subproc_pool\.py:main"
        r"|compile_worker/__main__\.py|(^|_utils/)worker\.py:_worker_loop",
        spawner=r"spawn\.py:join",
    ),
    Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),  # Open MPI
    Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),  # MVAPICH
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", launch_ids="PMI_SPAWNED"),  # MPICH, Intel MPI
    Launcher("PALS_RANKID"),
    Launcher("PMIX_RANK", launch_ids="PMIX_NAMESPACE"),
    # srun. Not SLURM_NTASKS, which is also set in a bare sbatch script, and that is one process.
    Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", launch_ids="SLURM_JOB_ID SLURM_STEP_ID"),
    Launcher(programs="deepspeed deepspeed.launcher. ds horovodrun"),
    Launcher(programs="accelerate accelerate-launch accelerate.commands. ray ray.scripts.scripts"),
    # multiprocessing and loky. A fork server's children have its `main` too, but only the server selects in it.
    Launcher(helpers=r"resource_tracker\.py:main|forkserver\.py:main\n.*selectors\.py"),
    Launcher(helpers=r"(^|multiprocessing/)managers\.py:serve_forever"),
    # `initwatch run` and the witness.
    Launcher(helpers=r"initwatch/_cli/|initwatch/_witness/"),
)
_GROUP_NAMES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "FI_PROVIDER", "UCX_TLS", "UCX_NET_DEVICES")
_GROUP_PREFIXES = ("NCCL_", "GLOO_", "TORCH_NCCL_")
_LIBRARIES = ("torch", "mpi4py", "tensorrt_llm", "vllm", "sglang", "transformers", "filelock", "ray")


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip().strip("\"'") if name else ""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def from_launchers(environ: Mapping[str, str]) -> Mapping[str, str]:
    """`environ` without the variables that only look like a launcher's.

    A program that starts Open MPI by itself, as a singleton, gets PMIX_RANK=0 and more. Its children inherit them.
    """
    if environ.get("OMPI_MCA_ess") != "singleton":
        return environ
    return {name: value for name, value in environ.items() if not name.startswith("PMIX_")}


def lightning_identity(environ: Mapping[str, str]) -> tuple[int, int] | None:
    """The rank and the world size of a process that Lightning's own launcher started, which sets no RANK.

    Rank 0 starts the others. Its own helpers then have LOCAL_RANK=0, so that proves nothing. On a later node the
    variables do not give the rank, because they do not say how many ranks a node has.
    """
    if "RANK" in environ or _number(environ, "NODE_RANK") != 0:
        return None
    rank, size = _number(environ, "LOCAL_RANK"), _number(environ, "WORLD_SIZE")
    return (rank, size) if rank and size and rank < size else None


def launcher_identity(environ: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The rank and the world size that the innermost launcher gave. None for what it did not give."""
    environ = from_launchers(environ)
    # Ranks made by MPI_Comm_spawn start again at 0, so a RANK that they inherit from their parent is wrong.
    rows = LAUNCHERS[1:] if environ.get("PMI_SPAWNED") == "1" else LAUNCHERS
    found = [(_number(environ, row.rank), _number(environ, row.size)) for row in rows]
    # Lightning does not use its own launcher under another, unless that has one task, as in `srun --pty bash`.
    if all(rank is None or size == 1 for rank, size in found) and (child := lightning_identity(environ)):
        return child
    for (rank, size), row in zip(found, rows, strict=True):
        if rank is not None:
            if not row.size:  # PMIx and PALS give no size, but may run under a launcher that does.
                size = next((size for other, size in found if other == rank and size), None)
            return rank, size or None
    return None, None


def local_size(environ: Mapping[str, str]) -> int | None:
    """How many ranks the launcher put on this host, if it says so."""
    # Where torch numbers the ranks, an outer launcher's count is of torchrun agents, and does not apply.
    for row in LAUNCHERS[:1] if "RANK" in environ else LAUNCHERS[1:]:
        if (count := _number(environ, row.local_size)) is not None:
            return count
    size, nodes = launcher_identity(environ)[1], _number(environ, "SLURM_STEP_NUM_NODES")
    return size // nodes if size and nodes and "RANK" not in environ else None


def is_helper_stack(frames: Sequence[tuple[str, str]], *, or_spawner: bool = False) -> bool:
    """Whether a main thread's (file, function) pairs, outermost first, show a launcher or a helper process."""
    import re  # Not at the top: it is slow to import, and no rank calls this.

    text = "\n".join(f"{file}:{function}" for file, function in frames).replace("\\", "/")
    patterns = [row.helpers for row in LAUNCHERS] + [row.spawner for row in LAUNCHERS if or_spawner]
    return any(re.search(pattern, text, re.M) for pattern in patterns if pattern)


def group_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that configure a process group. Pass them through `masking.masked` before showing them."""
    names = [name for name in list(environ) if name in _GROUP_NAMES or name.startswith(_GROUP_PREFIXES)]
    return {name: environ.get(name, "")[:300] for name in sorted(names)[:100]}


def group_settings() -> dict[str, str]:
    """This process's group variables, and the versions of the libraries that it has imported."""
    settings = group_variables(os.environ)
    settings["python"] = sys.version.split()[0]
    for library in _LIBRARIES:
        # Through __dict__, because a lazy module would import on attribute access.
        module = sys.modules.get(library)
        version = object.__getattribute__(module, "__dict__").get("__version__") if module else None
        if isinstance(version, str):
            settings[library] = "".join(version)
    return settings
