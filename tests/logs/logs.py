"""Writes stacks as the tools and launchers do, and reads a log as `initwatch explain` does."""

import io
import random

from initwatch._cli.explain import findings_in
from initwatch._logs.infer.merging import merge
from initwatch._logs.parse.reader import LogReader

LIB = "/env/lib/python3.11"
TORCH = f"{LIB}/site-packages/torch"
C10D = f"{TORCH}/distributed/distributed_c10d.py"
MAIN = [("/app/serve.py", 140, "<module>", "main()"), ("/app/serve.py", 97, "main", "engine.start()")]
BOOT = [
    (f"{LIB}/threading.py", 1002, "_bootstrap", "self._bootstrap_inner()"),
    (f"{LIB}/threading.py", 1045, "_bootstrap_inner", "self.run()"),
]
TQDM = [
    *BOOT,
    (f"{LIB}/site-packages/tqdm/_monitor.py", 60, "run", "self.was_killed.wait(self.sleep_interval)"),
    (f"{LIB}/threading.py", 331, "wait", "gotit = waiter.acquire(True, timeout)"),
]
LOADING = [*MAIN, ("/app/engine.py", 52, "load", "time.sleep(600)")]
DOWNLOADING = [*MAIN, (f"{LIB}/socket.py", 706, "readinto", "return self._sock.recv_into(b)")]


def collective(name):
    return [*MAIN, ("/app/engine.py", 88, "start", f"dist.{name}()"), (C10D, 4888, name, "work.wait()")]


BARRIER = collective("barrier")


def _outermost_first(frames):
    return [
        text
        for file, line, name, code in frames
        for text in (f'  File "{file}", line {line}, in {name}', f"    {code}")
    ]


def py_spy(rank, main, other=TQDM):
    lines = [f"Process {500 + rank}: python serve.py", "Python v3.11.7 (/env/bin/python3.11)", ""]
    for title, frames in (
        (f'{500 + rank} (active+gil): "MainThread"', main),
        (f'{600 + rank} (idle): "Thread-1"', other),
    ):
        lines += [
            f"Thread {title}",
            *(f"    {name} ({file}:{line})" for file, line, name, _ in reversed(frames)),
        ]
    return lines


def faulthandler(rank, main, other=TQDM):
    lines = []
    for title, frames in (
        (f"Thread 0x00007f{rank:04x}a000", other),
        (f"Current thread 0x00007f{rank:04x}b000 [python]", main),
    ):
        lines += [f"{title} (most recent call first):"]
        lines += [
            *(f'  File "{file}", line {line} in {name}' for file, line, name, _ in reversed(frames)),
            "",
        ]
    return lines[:-1]


def pytest_timeout(rank, main, other=TQDM):
    return [
        "+++++++++++++++ Timeout +++++++++++++++",
        f"~~~~~~~~ Stack of Thread-2 (14012{rank}) ~~~~~~~~",
        *_outermost_first(other),
        f"~~~~~~~~ Stack of MainThread (14013{rank}) ~~~~~~~~",
        *_outermost_first(main),
        "+++++++++++++++ Timeout +++++++++++++++",
    ]


def tensorrt_llm(rank, main, other=TQDM):
    prefix = f"[12/04/2025-18:38:28] [TRT-LLM] [RANK {rank}] [E]"
    return [
        f"{prefix} Hang detected after 300 seconds.",
        f"{prefix} Thread 1401{rank} stack trace:",
        *_outermost_first(other),
        "",
        f"{prefix} Thread 1402{rank} stack trace:",
        *_outermost_first(main),
    ]


FORMATS = (py_spy, faulthandler, pytest_timeout, tensorrt_llm)
PREFIXES = (
    "[default{r}]:",
    "[rank{r}]: ",
    "[1,{r}]<stderr>:",
    "[prterun-host-100629@1,{r}]<stdout>: ",
    "[{r}] ",
    "{r}: ",
    " {r}: ",
    "gpu-node{r}: ",
    "(RayWorkerWrapper pid=50{r}) ",
    "\x1b[36m(Actor pid=50{r}, ip=10.0.0.1)\x1b[0m ",
    "\x1b[1;36m(VllmWorker rank={r} pid=50{r})\x1b[0;0m ERROR 03-16 08:59:{s} [multiproc_executor.py:783] ",
    "(Worker_TP{r}_EP{r} pid=50{r}) ",
    "[2025-08-02 19:24:{s} TP{r}] ",
    "[pod/serve-{r}/main] 2025-05-16T13:12:{s}.645427617Z ",
    "worker-{r}    | ",
    "0: [rank{r}]: ",
    "2025-05-16T13:12:{s}.645427617Z [default{r}]:[rank{r}]: ",
    "node7: {r}: ",
    "Dec 25 10:00:{s} node7 python[50{r}]: ",
    "2025-05-16 13:12:{s},123 - myapp - rank={r} - ",
)
NOISE = (
    "Loading safetensors checkpoint shards:  50% 1/2",
    "INFO 03-16 08:59:57 [model_runner.py:12] Starting to load the model (llama.py:12)",
    "retrying (attempt:3)",
)


def interleaved(form, prefix, stacks, seed=0):
    """Line by line, with other output in between."""
    rng = random.Random(seed)
    pending = {rank: form(rank, stack) for rank, stack in stacks.items()}
    lines = []
    while pending:
        rank = rng.choice(list(pending))
        texts = [pending[rank].pop(0), *[rng.choice(NOISE)] * (rng.random() < 0.15)]
        lines += [prefix.format(r=rank, s=rng.randrange(10, 60)) + text for text in texts]
        if not pending[rank]:
            del pending[rank]
    return "\n".join(lines) + "\n"


def in_turn(form, stacks, prefix=""):
    return "".join(
        f"{prefix.format(r=rank, s=10)}{line}\n" for rank in stacks for line in form(rank, stacks[rank])
    )


def read(*logs, names=None):
    reader = LogReader()
    for at, log in enumerate(logs):
        reader.read(
            io.BytesIO(log.encode() if isinstance(log, str) else log), names[at] if names else f"log{at}"
        )
    return merge(reader)


def findings(*logs, **options):
    return findings_in(read(*logs, **options))


def verdict(*logs, **options):
    return [(each.cause, each.culprits, each.waiting) for each in findings(*logs, **options)]


def culprits(*logs, **options):
    return sorted({rank for each in findings(*logs, **options) for rank in each.culprits})


def main_stacks(*logs, **options):
    return {
        seen.rank: [(frame.file, frame.line, frame.function) for frame in seen.threads[0].frames]
        for seen in read(*logs, **options).snapshots
        if seen.threads
    }


def bare(stacks):
    return {rank: [frame[:3] for frame in frames] for rank, frames in stacks.items()}


ONE_LATE = {0: BARRIER, 1: BARRIER, 2: LOADING, 3: BARRIER}
RANK_2_IS_LATE = [("straggler", [2], [0, 1, 3])]
