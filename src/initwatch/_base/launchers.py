"""Which rank this is, and the settings of its group."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# The innermost launcher first: under `srun torchrun` a node's workers share one SLURM_PROCID.
# SLURM_NTASKS is not here, because a bare sbatch script has it and is one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PALS_RANKID", ""),
    ("PMIX_RANK", ""),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_GROUP_NAMES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "FI_PROVIDER", "UCX_TLS", "UCX_NET_DEVICES")
_GROUP_PREFIXES = ("NCCL_", "GLOO_", "TORCH_NCCL_")
_LIBRARIES = ("torch", "mpi4py", "tensorrt_llm", "vllm", "sglang", "transformers", "filelock", "ray")


def _number(text: str) -> int | None:
    text = text.strip().strip("\"'")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def launcher_identity(environ: Mapping[str, str]) -> tuple[int | None, int | None]:
    """The rank and the world size that the innermost launcher gave, where it gave them."""
    # Spawned MPI ranks start again at 0, whatever they inherit from their parent's launcher.
    launchers = _LAUNCHERS[1:] if environ.get("PMI_SPAWNED") == "1" else _LAUNCHERS
    found = [(_number(environ.get(rank, "")), _number(environ.get(size, ""))) for rank, size in launchers]
    for (rank, size), (_, size_name) in zip(found, launchers, strict=True):
        if rank is not None:
            if not size_name:  # PMIx and PALS give none, but may run under one that does.
                size = next((size for other, size in found if other == rank and size), None)
            return rank, size or None
    return None, None


def group_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Only the listed variables are read. Pass them through `masking.masked` before they are shown."""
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
