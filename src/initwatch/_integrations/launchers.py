"""What a command line, the launchers' variables and an `init_process_group` call say of a process. Pure."""

from __future__ import annotations

import os
import re
import zlib

from .._base.launchers import launcher_identity
from .._monitor.origin import Origin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

# Python programs that may find a rank's variables and are no rank. One that is missing here is
# taken for a rank until its first worker appears.
_LAUNCHERS = (
    r"torchrun|torch\.distributed\.(run|launch)|deepspeed(\.launcher\.\w+)?|ds|ft_launcher|horovodrun"
    r"|accelerate(-launch|\.commands\.\w+)?|ray(\.scripts\.scripts)?"
)
_TOOLS = r"initwatch|pip[\d.]*|pipx|pipenv|poetry|pdm|hatch|conda|tox|nox|venv|virtualenv|compileall"
_LAUNCH_NAMES = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "PMI_SPAWNED", "SLURM_JOB_ID", "SLURM_STEP_ID")


def program(argv: Sequence[str]) -> str:
    """The module, or the script's file name, that an interpreter was started with."""
    words = iter(argv[1:])
    for word in words:
        if not word.startswith("-"):
            return os.path.basename(word)
        if word == "--check-hash-based-pycs":
            next(words, "")
        elif match := re.fullmatch(r"-[A-Za-z]*?([cmWX])(.*)", word, re.S):
            value = match[2] or next(words, "")
            if match[1] in "cm":
                return value if match[1] == "m" else ""
    return ""


def is_launcher(name: str) -> bool:
    """It uses up the variables that it finds: they do not describe its children."""
    return re.fullmatch(_LAUNCHERS, name) is not None


def is_tool(name: str) -> bool:
    """It may run the rank as its child."""
    return re.fullmatch(_TOOLS, name) is not None


def identity(environ: Mapping[str, str]) -> tuple[int | None, int | None]:
    if "SLURM_STEP_NUM_TASKS" not in environ:  # An sbatch script has SLURM_PROCID=0, and is no rank.
        environ = {name: value for name, value in environ.items() if name != "SLURM_PROCID"}
    rank, size = launcher_identity(environ)
    return rank, size if rank is not None and size is not None and rank < size else None


def signature(environ: Mapping[str, str], rank: int | None, size: int | None) -> str:
    """The same in a rank and its helpers, and different once another launcher has come between.

    Which variables give the rank does not count, since a rank may copy Slurm's or MPI's into torch's.
    """
    told = rank, size, [environ.get(name) for name in _LAUNCH_NAMES]
    return f"{zlib.crc32(ascii(told).encode()):08x}"


def _master(environ: Mapping[str, str]) -> str:
    return f"{environ.get('MASTER_ADDR', '')}:{environ['MASTER_PORT']}" if "MASTER_PORT" in environ else ""


def origin(environ: Mapping[str, str], starter: str) -> Origin:
    """Of a rank that has variables. `starter` names the process that started it."""
    spawned = environ.get("PMI_SPAWNED") == "1"
    if "RANK" in environ and not spawned:
        run, restarts = environ.get("TORCHELASTIC_RUN_ID"), environ.get("TORCHELASTIC_RESTART_COUNT", "")
        attempt = int(restarts[:9]) if restarts.isdecimal() else 0
        # Not the run's id, which each host's torchrun may choose for itself.
        return Origin("torchrun" if run else "", _master(environ) or starter, attempt)
    if "PMIX_NAMESPACE" in environ:
        return Origin(f"pmix {environ['PMIX_NAMESPACE']}", "-")
    if "SLURM_STEP_ID" in environ and environ.get("PMI_RANK") in (None, environ.get("SLURM_PROCID")):
        if "MPI_LOCALRANKID" not in environ:  # MPICH's mpiexec, which may itself run as a step.
            return Origin(f"slurm {environ.get('SLURM_JOB_ID')}.{environ['SLURM_STEP_ID']}", "-")
    return Origin("mpi spawn" if spawned else "mpi", starter)


def group_call(
    arguments: Mapping[str, object], environ: Mapping[str, str]
) -> tuple[int | None, int | None, str]:
    """The rank, world size and meeting place of an `init_process_group` call, found as torch finds them."""
    method, store = arguments.get("init_method"), arguments.get("store")
    place, _, query = (method if isinstance(method, str) else "env://").partition("?")
    from_environ = store is None and place.startswith("env:")

    def number(name: str) -> int | None:
        given = arguments.get(name)
        if hasattr(given, "__index__") and (value := int(given.__index__())) >= 0:
            return value
        in_query = re.search(rf"(?:^|&){name}=(\d+)", query)
        text = in_query[1] if in_query else environ.get(name.upper(), "").strip() if from_environ else ""
        return int(text) if text.isdecimal() else None

    if store is not None:
        store = getattr(store, "underlying_store", store)
        place = f"{getattr(store, 'host', '')}:{getattr(store, 'port', getattr(store, 'path', ''))}".strip(
            ":"
        )
    return number("rank"), number("world_size"), _master(environ) if from_environ else place
