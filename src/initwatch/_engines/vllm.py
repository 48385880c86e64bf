"""vLLM: an API server starts an engine core for each replica, and each core starts its workers.

With one worker there is no worker process, and the core itself is the rank.
"""

from .model import Engine, EngineWait, Role

_CORE, _EXECUTOR = r"engine/core\.py", r"multiproc_executor\.py"

ENGINE = Engine(
    roles=(
        Role("API server", r"entrypoints/(cli/serve|openai/api_server)\.py", r"cmd|run_server\w*"),
        Role("EngineCore", _CORE, "run_engine_core"),
        Role("DP coordinator", r"engine/coordinator\.py", "run_coordinator"),
        Role("vLLM worker", _EXECUTOR, "worker_main", is_rank=True),
    ),
    waits=(
        EngineWait("workers", r"engine/utils\.py", "wait_for_engine_startup", "poll"),
        EngineWait("workers", r"core_client\.py", "__init__|get_output|call_utility", "poll|get|result"),
        EngineWait("parent", _CORE, "startup_handshake", "poll"),
        EngineWait("workers", _EXECUTOR, "wait_for_ready", "wait"),
        EngineWait("workers", _EXECUTOR, "_init_executor|get_response", "wait_until_ready|dequeue"),
        EngineWait("requests", _CORE, "_process_input_queue", "get"),
        EngineWait("requests", r"engine/coordinator\.py", "process_input_socket", "poll"),
        EngineWait("parent", _EXECUTOR, "worker_main", "wait_until_ready"),
        EngineWait("work", _EXECUTOR, "worker_busy_loop", "dequeue"),
    ),
)
