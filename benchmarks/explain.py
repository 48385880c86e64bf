"""Memory and time of `initwatch explain` on large logs, piped in so that they need no disk.

python benchmarks/explain.py [--megabytes 1000] [KIND...]
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.logs import logs, messages

MOST_MEGABYTES, MOST_GROWTH = 200, 12
PREFIX = "2025-05-16T13:12:{s}.645427617Z [rank{r}]: "
ENDING = logs.interleaved(logs.faulthandler, PREFIX, logs.ONE_LATE)


def usual():
    """A chatty job, whose four ranks dump their stacks once in each megabyte."""
    line = (
        "INFO 03-16 08:59:57 [loader.py:458] Loading weights: shard {} of the checkpoint took 1.3 seconds\n"
    )
    chatter = "".join(PREFIX.format(r=at % 4, s=10) + line.format(at) for at in range(7000))
    return itertools.repeat(chatter + ENDING)


def _entries():
    """Of a server, in which ids and words vary as they do in a real log."""
    rng = random.Random(1)
    words = [each for each in dir(os) if each.islower()]
    for at in itertools.count():
        rank = at % 4
        clock = f"03-16 08:{at // 6000 % 60:02}:{at // 100 % 60:02}"
        head = f"(Worker_TP{rank} pid=50{rank}) {{}} {clock} [core.py:{rank + 1}58] "
        if at % 100 == 99:
            frames = [
                (f"/app/{name}.py", 7, name, f"return self.{name}(request)") for name in rng.sample(words, 12)
            ]
            prefix = head.format("ERROR")
            yield messages.traceback(rank, f"ValueError: bad request {at}", frames, prefix)
        else:
            request = f"{rng.choice(('Added', 'Finished'))} request cmpl-{rng.getrandbits(64):x}"
            yield f"{head.format('INFO')}{request} for {rng.choice(words)}: {rng.randrange(4096)} tokens\n"


def tracebacks():
    """An ordinary log, in which 1 % of the entries are tracebacks of 12 frames."""
    return itertools.repeat("".join(itertools.islice(_entries(), 50_000)))


def nccl():
    """Nothing but the lines of NCCL_DEBUG_SUBSYS=COLL."""
    return itertools.repeat("".join(messages.nccl_call(at % 4, 4, at // 4) for at in range(4000)))


def dumps():
    """Nothing but interleaved dumps, of 4,000 ranks."""
    stacks = {rank: logs.LOADING if rank == 2 else logs.BARRIER for rank in range(4000)}
    return itertools.repeat(logs.interleaved(logs.tensorrt_llm, PREFIX, stacks))


def distinct():
    """No process and no frame is ever the same."""
    for pid in itertools.count():
        frames = [(f"/app/{'deep/' * 12}m{pid}.py", line, "step", "") for line in range(1, 41)]
        yield logs.in_turn(logs.py_spy, {pid: frames})


def one_line():
    """No line break at all."""
    return itertools.repeat('File "x.py", line 1 in f [rank1]: ' * 30_000)


KINDS = {kind.__name__: kind for kind in (usual, tracebacks, nccl, dumps, distinct, one_line)}


def measure(kind, megabytes):
    """CPU seconds for each megabyte, and the peak of memory in megabytes."""
    command = [sys.executable, "-m", "initwatch", "explain", "--json"]
    with tempfile.TemporaryFile() as output:
        reader, written = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output), 0
        for text in kind():
            written += reader.stdin.write(text.encode())
            if written >= megabytes * 1e6:
                break
        reader.stdin.write(f"\n{ENDING}".encode())
        reader.stdin.close()
        _, status, usage = os.wait4(reader.pid, 0)
        output.seek(0)
        assert status == 0 and json.load(output)["findings"][0]["culprits"] == [2]
    return (usage.ru_utime + usage.ru_stime) / (written / 1e6), usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(KINDS)}; all by default")
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the larger log")
    arguments, met = parser.parse_args(), True
    for name in arguments.kinds or KINDS:
        small, _ = measure(KINDS[name], arguments.megabytes / 10)
        large, memory = measure(KINDS[name], arguments.megabytes)
        growth = 10 * large / small
        met &= memory < MOST_MEGABYTES and growth < MOST_GROWTH
        print(
            f"{name:9} {arguments.megabytes} MB: peak {memory:.0f} MB, {1 / large:.0f} MB a CPU second, "
            f"{growth:.1f} times the time of a tenth",
            flush=True,
        )
    return not met


if __name__ == "__main__":
    sys.exit(main())
