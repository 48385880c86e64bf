from types import SimpleNamespace

import pytest

from initwatch._base import identify
from initwatch._base.launchers import launcher_identity, local_size
from initwatch._base.origin import Origin

ENVIRON = {"RANK": "2", "WORLD_SIZE": " 4", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("command", "name", "launches"),
    [
        ("python /opt/bin/torchrun train.py", "torchrun", True),
        ("python -u -X dev -Wignore -m torch.distributed.run train.py", "torch.distributed.run", True),
        ("python -umdeepspeed.launcher.launch", "deepspeed.launcher.launch", True),
        ("python -W ignore train.py -m torchrun", "train.py", False),
        ("python -m mpi4py torchrun", "mpi4py", False),
        ("python -Xfrozen_modules=off my_torchrun.py", "my_torchrun.py", False),
        ("python -c torchrun", "", False),
        ("python", "", False),
    ],
)
def test_the_program_is_found_behind_the_interpreters_options(command, name, launches):
    assert identify.program(command.split()) == name
    assert identify.is_launcher(name) is launches


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, (2, 4, "head:29500")),
        ({"init_method": "env://", "rank": 0, "world_size": -1}, (0, 4, "head:29500")),
        ({"init_method": "tcp://h:1?world_size=8&rank=5"}, (5, 8, "tcp://h:1")),
        ({"init_method": "file:///tmp/x"}, (None, None, "file:///tmp/x")),
        ({"store": SimpleNamespace(host="h", port=9), "rank": 1, "world_size": 2}, (1, 2, "h:9")),
    ],
)
def test_a_call_is_read_as_torch_reads_it(arguments, expected):
    assert identify.group_call(arguments, ENVIRON) == expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({**ENVIRON, "LOCAL_WORLD_SIZE": "2", "MPI_LOCALNRANKS": "1"}, 2),
        ({**ENVIRON, "MPI_LOCALNRANKS": "1", "SLURM_STEP_NUM_NODES": "2"}, None),
        ({"PMI_RANK": "0", "MPI_LOCALNRANKS": "3"}, 3),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}, 4),
    ],
)
def test_the_local_size_is_the_innermost_launchers(environ, expected):
    assert local_size(environ) == expected


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, (1, 4)),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, (1, 4)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4)),
        ({"RANK": "2"}, (2, 4)),
        ({"LOCAL_RANK": "0"}, (None, None)),
        ({"NODE_RANK": "1"}, (None, None)),
    ],
)
def test_lightnings_variables_give_a_rank_only_where_they_are_certain(more, expected):
    assert launcher_identity({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4", **more}) == expected


def test_only_another_launch_or_rank_changes_the_signature():
    signature = identify.signature(ENVIRON, 2, 4)
    assert identify.signature({**ENVIRON, "LOCAL_RANK": "1", "MASTER_PORT": "1"}, 2, 4) == signature
    assert identify.signature({**ENVIRON, "TORCHELASTIC_RUN_ID": "none"}, 2, 4) != signature
    assert identify.signature(ENVIRON, 0, 4) != signature


def test_an_origin_survives_the_trip_whatever_its_meeting_place_holds():
    origin = Origin.parse(str(Origin("mpi", "file:///a|b", 3, 77)))
    assert (origin.family, origin.rendezvous, origin.attempt, origin.parent) == ("mpi", "file:///a|b", 3, 77)
