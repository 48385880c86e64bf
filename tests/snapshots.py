"""Made-up snapshots for the pure tests. Unless told otherwise, a rank has shown nothing for two periods."""

from initwatch._diagnosis.verdict import diagnose
from initwatch._model.evidence import Exit, Frame, Holder, Lock, Progress, Snapshot, Thread

PERIOD = 10.0
C10D = "/v/site-packages/torch/distributed/distributed_c10d.py"


def thread(code="", *library, line=7, name="MainThread", tid=1, **fields):
    frames = (Frame("/job/engine.py", line, "start", code), *(Frame(file, 9, call) for file, call in library))
    return Thread(name, frames, tid=tid, ident=tid, **{"lead": tid == 1, **fields})


def sleeping(**fields):
    return thread("time.sleep(60)", **{"blocked": "sleep", **fields})


def collective(name="barrier", line=88, **facts):
    return thread(f"dist.{name}()", (C10D, name), line=line, blocked="futex", facts={"group": "", **facts})


def locking(path="/cache/a.lock", **fields):
    library = ("/v/site-packages/filelock/_api.py", "acquire")
    return thread("with lock:", library, blocked="sleep", wakes=True, facts={"path": path}, **fields)


def lock(*pids, path="/cache/a.lock", progress=(), **fields):
    holders = tuple(Holder(pid, '"python other.py"', "sleeping", progress) for pid in pids)
    return (Lock(path, **{"filesystem": "ext4", "local": True, "age": 99.0, **fields}, holders=holders),)


def did(kind, age=0.0, tid=1):
    return (Progress(kind, age, 1e6, "/m/w.bin", tid),)


def rank(number, *threads, **fields):
    times = dict.fromkeys(("elapsed_sec", "quiet_sec", "looked_sec"), 2 * PERIOD)
    defaults = {"host": "node", "pid": 100 + number, "session": f"s{number}", "period": PERIOD, **times}
    return Snapshot(number, threads=threads, **{**defaults, **fields})


def world(size, **unusual):
    """All in a barrier, but for `r2=rank(2, ...)`."""
    return [unusual.get(f"r{number}") or rank(number, collective()) for number in range(size)]


def causes(snapshots, size=None):
    return [(each.cause, each.culprits) for each in diagnose(snapshots, size or len(snapshots))]


def forming(number, port=500, size=4, connected=True, **facts):
    given = {"hostname": "head", "port": str(port), "world_size": str(size), "rank": str(number), **facts}
    return rank(number, collective("init_process_group", **given), peers=(f"10.0.0.1:{port}",) * connected)


def died(number, ago, signal="SIGKILL"):
    return rank(number, liveness="dead", exit=Exit(signal=signal), ending_sec=ago)
