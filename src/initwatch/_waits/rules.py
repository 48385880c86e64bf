"""The table of known waits. Teaching initwatch another library's way of waiting is one row here.

The first row that matches a stack wins. A row matches a frame by its file and function, or
matches the innermost source line, which is all that shows of a call into native code.
`reads` names locals of the matched frame to keep as facts. Reading another thread's locals is
not free of side effects before Python 3.13, so only rows for well-known frames may ask for it.

Standard library only: the rank reads the facts, and the diagnosis reads the kinds.
"""

from __future__ import annotations

import functools
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from .._model.evidence import Frame


class Row:
    __slots__ = ("code", "file", "function", "innermost", "kind", "name", "reads")

    def __init__(
        self,
        kind: str,
        *,
        file: str = "",
        function: str = "",
        code: str = "",  # Group "op" names the call and group "on" its object.
        innermost: int = 0,  # Look only at this many innermost frames.
        name: str = "",
        reads: tuple[tuple[str, str], ...] = (),
    ) -> None:
        self.kind, self.file, self.function, self.code = kind, file, function, code
        self.innermost, self.name, self.reads = innermost, name, reads

    def matches_frame(self, file: str, function: str) -> bool:
        return (
            not self.code
            and re.fullmatch(self.function or ".*", function.rpartition(".")[2]) is not None
            and re.search(f"(?:^|/)(?:{self.file or '.*'})$", file.replace("\\", "/")) is not None
        )


def _same(*names: str) -> tuple[tuple[str, str], ...]:
    return tuple((name, name) for name in names)


_C10D = r"distributed_c10d\.py"
_TORCH_COLLECTIVES = (
    r"(monitored_)?barrier|_?(all_gather|reduce_scatter)\w*|(all_reduce|all_to_all|broadcast)\w*|reduce"
    r"|gather(_object)?|scatter(_object_list)?|new_(sub)?group\w*|(split|shrink|destroy_process)_group"
)
_COMM = r"(?P<on>[\w.]*(?i:comm|mpi|world)[\w.]*(\(\))?)"
_ANY = r"(?P<on>[\w.]*(\(\))?)"
_MPI_PLAIN = r"[Bb]arrier|[Bb]cast|[Aa]ll(reduce|gatherv?|toall[vw]?)|Reduce\w*|Gatherv?|Scatterv?"
_MPI_AMBIGUOUS = (
    r"reduce|gather|scatter|[Ss]can|[Ee]xscan|Split\w*|Dup|Clone|Create\w*|Spawn|Merge|Disconnect"
)
_LOCK_PATH = (("path", "lock_filename"), ("path", "self.lock_file"), ("class", "self.__class__.__name__"))

KNOWN_WAITS = (
    # Threads with nothing to do. Reports fold them away.
    Row("idle", file=r"tqdm/_monitor\.py|compile_worker/(subproc_pool|timer)\.py|_inductor/async_compile\.py",
        function="run|_read_thread|_watch"),
    Row("idle", file=r"futures/thread\.py", function="_worker", innermost=1),
    Row("idle", file=r"multiprocessing/pool\.py", function=r"_handle_(workers|tasks|results)"),
    Row("idle", file=r"multiprocessing/queues\.py", function="_feed", innermost=2),
    Row("idle", file=r"futures/process\.py", function="wait_result_broken_or_wakeup"),
    # Forming a group.
    Row("rendezvous", file=_C10D, function="init_process_group",
        reads=_same("init_method", "rank", "world_size")),
    Row("rendezvous", file=r"distributed/rendezvous\.py", function="_create_c10d_store", name="TCPStore",
        reads=_same("hostname", "port", "rank", "world_size")),
    Row("rendezvous", code=r"\b(?P<op>TCPStore)\("),
    Row("collective", code=r"from\s+mpi4py(\.MPI\s+import|\s+import\s.*\bMPI\b)|mpi4py\.MPI\b[^.]*$|MPI\.Init",
        name="MPI_Init"),
    # Waiting for other ranks.
    Row("collective", file=_C10D, function=_TORCH_COLLECTIVES, reads=_same("group")),
    Row("message", file=_C10D, function=r"(recv|send)(_object_list)?", reads=_same("group", "src", "dst")),
    Row("collective", file=r"torch/distributed/utils\.py",
        function="_verify_param_shape_across_processes|_sync_params_and_buffers"),
    Row("collective", file=r"multiprocessing/synchronize\.py", function="wait_for", name="barrier"),
    Row("collective", file=r"threading\.py", function="_wait|_enter", innermost=4, name="barrier"),
    Row("collective", code=rf"{_ANY}\.(?P<op>{_MPI_PLAIN})\("),
    Row("collective", code=rf"{_COMM}\.(?P<op>{_MPI_AMBIGUOUS})\("),
    Row("collective", code=rf"{_ANY}\.(?P<op>reduce|gather|scatter)\(.*\broot\s*="),
    Row("message", code=rf"{_COMM}\.(?P<op>(?i:s?send|recv|sendrecv|m?probe))\("),
    Row("message", code=rf"{_ANY}\.(?P<op>Recv|S?[Ss]end(?=\(.*\bdest\s*=)|recv(?=\(.*\bsource\s*=))\("),
    Row("collective", code=rf"\bdist\w*\.(?P<op>{_TORCH_COLLECTIVES})\(.*async_op.*\.wait\("),
    # A wait() with no Python frame under it is native: torch's Work or Future, or an MPI request.
    Row("peers", code=r"(?P<op>\bMPI\.Finalize|\w*(?<!\bos)\.[Ww]ait(all|any|some)?|(?i:\w*store)\.get)\("),
    Row("peers", file=r"distributed/_functional_collectives\.py", function="wait_tensor"),
    Row("peers", file=r"shm_broadcast\.py", function="acquire_read|acquire_write|wait_until_ready"),
    Row("peers", file=r"mpi4py/futures/_core\.py", function="client_exec", name="a wait for the pool's workers"),
    Row("gpu", file=r"torch/(cuda|xpu|accelerator)/(__init__|streams)\.py", function="synchronize"),
    Row("gpu", code=r"\.(?P<op>synchronize)\(|\b(cuda|cu)\w*Synchronize\(|\bnccl[A-Z]\w+\(", name="a GPU call"),
    # File locks. "marker": the file's existence is the lock.
    Row("marker_lock", file=r"file_baton\.py", function="wait", reads=(("path", "self.lock_file_path"),)),
    Row("file_lock", file=r"filelock(\.py|/.*)", function="acquire|_poll_until_acquired", reads=_LOCK_PATH),
    Row("file_lock", file=r"(fasteners/process_lock|portalocker/utils)\.py", function="acquire",
        reads=(("path", "self.path"), ("path", "self.filename"))),
    Row("file_lock", file=r"huggingface_hub/utils/_fixes\.py", function="WeakFileLock", innermost=1,
        reads=(("path", "lock.lock_file"),)),
    Row("file_lock", code=r"\b(?P<op>flock|lockf)\(|\bF_(OFD_)?SETLKW\b", name="fcntl"),
    # A function of the job's own whose name says what it waits for.
    Row("peers", function=r"_?((mpi|dist|local|global|file|store|sync)_)?(barrier|all_?reduce|all_?gather)"
                          r"|wait_for_(peers|everyone|all_ranks|other_ranks|others)", innermost=3),
    # Waiting for the rank's own threads and children.
    Row("child", file=r"subprocess\.py", function="wait|_wait|_try_wait|communicate|_communicate", innermost=3,
        name="a wait for a child process"),
    Row("child", file=r"multiprocessing/(popen_\w+|pool)\.py", function="wait|poll", innermost=4,
        name="a wait for a child process"),
    Row("child", code=r"\bos\.(?P<op>system|wait\w*)\(", name="a wait for a child process"),
    Row("process", file=r"multiprocessing/(synchronize|connection|queues|managers)\.py", innermost=1,
        name="a wait for another process"),
    Row("join", file=r"threading\.py", function="join", innermost=2, reads=(("thread", "self._ident"),)),
    Row("future", file=r"futures/_base\.py", function="result|exception|wait|as_completed", innermost=3,
        name="a wait for a future"),
    Row("event", file=r"queue\.py", function="get|put|join", innermost=2, name="a wait on a queue"),
    Row("event", file=r"threading\.py", function="wait|acquire", innermost=1, name="a wait for an event"),
    Row("event", file=r"selectors\.py", function="select", innermost=1, name="a wait for events"),
    Row("thread_lock", file=r"logging/__init__\.py", function="acquire", innermost=1, name="a logging lock"),
    Row("thread_lock", file=r"<frozen importlib\._bootstrap>", function="acquire", innermost=1,
        name="an import lock"),
    Row("thread_lock", code=r"^with\s+(?P<on>[\w.\[\]]+(\s*,\s*[\w.\[\]]+)*)\s*:", name="a thread lock"),
    Row("thread_lock", code=r"(?P<on>[\w.\[\]]+)\.acquire\(", name="a thread lock"),
    Row("socket", file=r"(socket|ssl|util/connection)\.py", innermost=1,
        function=r"readinto|read|recv\w*|send\w*|do_handshake|create_connection|getaddrinfo"),
    Row("sleep", code=r"\b(?P<op>sleep|pause)\("),
)  # fmt: skip


@functools.lru_cache(maxsize=1 << 14)
def rows_for(file: str, function: str) -> tuple[Row, ...]:
    """The rows that match one frame, in the table's order."""
    return tuple(row for row in KNOWN_WAITS if row.matches_frame(file, function))


def is_idle(frames: Sequence[Frame]) -> bool:
    """A thread that only waits for work."""
    return any(
        row.kind == "idle" and depth < (row.innermost or 8)
        for depth, frame in enumerate(reversed(frames[-8:]))
        for row in rows_for(frame.file, frame.function)
    )
