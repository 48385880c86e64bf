import pytest

from initwatch._base.identify import CLAIM, may_be_a_rank, signature
from initwatch._base.launchers import group_variables, launcher_identity
from initwatch._base.masking import mask, masked


@pytest.mark.parametrize(
    ("variables", "identity"),
    [
        ("", (None, None)),
        ("RANK=3 WORLD_SIZE=8", (3, 8)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=1", (1, 2)),
        ("PMI_RANK=2 PMI_SIZE=4", (2, 4)),
        ("PMIX_RANK=5", (5, None)),
        (
            "PMIX_RANK=0 OMPI_MCA_ess=singleton",
            (None, None),
        ),  # A child of a program that started MPI by itself.
        ("PMIX_RANK=5 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6", (5, 6)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (1, 2)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=3", (1, 3)),
        ("PALS_RANKID=7", (7, None)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=11 WORLD_SIZE=16", (11, 16)),  # srun torchrun
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, None)),  # A bare sbatch script.
        ("RANK=3 WORLD_SIZE=8 PMI_SPAWNED=1 PMI_RANK=0 PMI_SIZE=2", (0, 2)),
        ("RANK=-1 WORLD_SIZE= PMI_RANK=1 PMI_SIZE=2", (1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(variables, identity):
    assert launcher_identity(dict(each.split("=") for each in variables.split())) == identity


def test_a_ranks_helper_stays_one_after_the_rank_has_started_mpi_by_itself():
    rank = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    helper = {**rank, CLAIM: f"{signature(rank, 0, 1)} 7 armed"}
    helper |= {"OMPI_MCA_ess": "singleton", "PMIX_RANK": "0", "PMIX_NAMESPACE": "79"}
    assert not may_be_a_rank(helper, ["python", "-c", "pass"], 8, lone=False)


def test_only_listed_variables_are_read_and_secrets_are_masked():
    environ = {"HF_TOKEN": "a", "HOME": "/h", "NCCL_DEBUG": "INFO", "NCCL_IB_PKEY": "3", "NCCL_AUTH_KEY": "b",
               "GLOO_X": "hf_abcdefghijklmnop", "MASTER_ADDR": "tcp://me:pw@node-1"}  # fmt: skip
    assert masked(group_variables(environ)) == {
        "NCCL_DEBUG": "INFO",
        "NCCL_IB_PKEY": "3",
        "NCCL_AUTH_KEY": "***",
        "GLOO_X": "***",
        "MASTER_ADDR": "tcp://***@node-1",
    }


def test_a_command_keeps_its_paths_and_loses_its_secrets():
    path = "/cache/models--x/snapshots/0123456789abcdef0123456789abcdef01234567/model.bin"
    assert mask(f"python job.py {path} --api-key hunter2") == f"python job.py {path} --api-key ***"
