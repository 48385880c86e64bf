"""`vllm`, with forked engine and workers (the CPU platform forces spawn): imports once, not four times."""

import sys

import vllm.envs

vllm.envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
from vllm.entrypoints.cli.main import main  # noqa: E402

sys.exit(main())
