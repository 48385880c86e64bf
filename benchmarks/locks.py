"""The locks' costs, as ratios taken in one run, and their full-size stress runs.

python benchmarks/locks.py [ratios] [build] [publish] [wine]      all four by default
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import filelock

import initwatch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.locks import wine  # noqa: E402

STRESS = ROOT / "tests" / "locks" / "stress.py"
HANG_AFTER = 1800


def compare(name, ours, theirs, calls, *, pause=0.0, target=None):
    """The two take turns, so that both meet the same load. Returns whether the target is met."""

    def cost(action):
        time.sleep(pause)
        began = time.perf_counter()
        for _ in range(calls):
            action()
        return (time.perf_counter() - began) / calls

    pairs = [(cost(ours), cost(theirs)) for _ in range(31)]
    ratio = statistics.median(a / b for a, b in pairs)
    a, b = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
    print(
        f"{name}: {ratio:.1f} times ({a:.1f} us against {b:.1f} us)"
        + (f", target {target}" if target else "")
    )
    return target is None or ratio <= target


def ratios(folder):
    def ours():
        with initwatch.file_lock(ours_path):
            pass

    def plain():
        with filelock.FileLock(plain_path):
            pass

    def build(temp):
        temp.write_bytes(b"built")

    ours_path, plain_path, result = (str(folder / name) for name in ("a.lock", "b.lock", "result"))
    build_once = initwatch.build_once
    build_once(result, build)
    against = f"a fresh FileLock {filelock.__version__}"
    met = [
        compare(f"uncontended file_lock / {against}", ours, plain, 200, target=4),
        compare("the same, one call after a pause", ours, plain, 1, pause=0.1),
        compare(
            "finished build_once / os.stat",
            lambda: build_once(result, build),
            lambda: os.stat(result),
            5000,
            target=5,
        ),
    ]
    return all(met)


def stress(name, command, env=None):
    began = time.monotonic()
    # Pipes for all three streams: under Wine, Python does not start with one that is a file.
    done = subprocess.run(
        list(map(str, command)), env=env, input="", capture_output=True, text=True, timeout=HANG_AFTER
    )
    sys.stderr.write(done.stderr)
    done.check_returncode()
    totals = json.loads(done.stdout)
    print(f"{name}, {time.monotonic() - began:.0f} s: {totals}")
    return not any(
        count for key, count in totals.items() if key not in ("rounds", "kills", "publishes", "reads")
    )


def build(folder):
    met = [
        stress(way, [sys.executable, STRESS, way, folder / way, 1000])
        for way in ("build", "build-without-flock")
    ]
    return all(met)


def publish(folder):
    return stress("publish", [sys.executable, STRESS, "publish", folder / "cache", 10_000])


def under_wine(folder):
    if reason := wine.missing():
        sys.exit(reason)
    with wine.prefix() as variables:
        env = {**os.environ, **variables}
        command = [*wine.PYTHON, wine.windows_path(STRESS)]
        stress(
            "os.replace and open under Wine",
            [*command, "plain", wine.windows_path(folder / "a"), 1000],
            env,
        )
        return stress(
            "publish under Wine", [*command, "publish", wine.windows_path(folder / "b"), 10_000], env
        )


def main():
    parts = {"ratios": ratios, "build": build, "publish": publish, "wine": under_wine}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part is called {', '.join(sorted(unknown))}; choose from {', '.join(parts)}")
    missed = []
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            if not parts[name](Path(folder)):
                missed.append(name)
    if missed:
        sys.exit(f"missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
