"""The CPU time of a short Python process under `initwatch run`, as a multiple of its plain time. The target is 1.3.

python -m benchmarks.child_cost [--rounds N]
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import initwatch

SHORT_SCRIPT = "import json, sys\njson.dumps({'arguments': sys.argv})\n"


def cpu_sec(command, environ):
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, environ), 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def measure(script, rounds):
    """Runs under `initwatch run`. Plain and watched children take turns, so that both meet the same load."""
    plain = {
        name: value for name, value in os.environ.items() if "INITWATCH" not in name and name != "PYTHONPATH"
    }
    medians = {}
    for name, arguments in {"python -c pass": ["-c", "pass"], "a short script": [script]}.items():
        command = [sys.executable, *arguments]
        pairs = [(cpu_sec(command, plain), cpu_sec(command, os.environ)) for _ in range(rounds)]
        medians[name] = [statistics.median(times) for times in zip(*pairs, strict=True)]
    print(json.dumps(medians))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.rounds)
    compileall.compile_dir(Path(initwatch.__file__).parent, quiet=1)  # As pip does when it installs.
    print("| child | of | plain | under `run` | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "short.py")).write_text(SHORT_SCRIPT)
        for parent, variables in {"a rank": {"RANK": "0", "WORLD_SIZE": "1"}, "no rank": {}}.items():
            command = [sys.executable, "-m", "initwatch", "run", "--", sys.executable, __file__]
            command += ["--measure", str(script), "--rounds", str(options.rounds)]
            output = subprocess.check_output(command, env=os.environ | variables)
            for name, (plain, watched) in json.loads(output).items():
                print(
                    f"| {name} | {parent} | {plain * 1e3:.1f} ms | {watched * 1e3:.1f} ms | {watched / plain:.2f} |"
                )


if __name__ == "__main__":
    main()
