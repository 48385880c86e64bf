"""Many whole startups that misbehave at the shortest period. None may crash, hang, end otherwise or leave a process.

python -m tests.harm.soak [--startups N] [--dumps N] [--seed N] [OTHER_PYTHON ...]
"""

import argparse
import collections
import contextlib
import ctypes
import importlib.util
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

import psutil

import initwatch
from tests.jobs import BIN, PATIENCE, ROOT, Log, clean_environ, until

HABITS = ("recurse", "threads", "garbage", "fork", "spawn", "tasks", "dying")
PARTIES = ("rank", "witness", "relay", "monitor", "monitor's GIL", "all")
SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGPWR")
# The exit status that each has without initwatch, and what a monitor should make of it.
ENDINGS = {
    "ready": (0, "ready"),
    "ready, then _exit": (0, "ready"),
    "raise": (1, "failed"),
    "exit": (3, "failed"),
    "_exit": (4, "failed"),
    "exec": (6, "failed"),
    "killed": (-signal.SIGKILL, "failed"),
    "ctrl-c": (-signal.SIGINT, None),  # It may come before arm().
}
_HARM = re.compile(
    r"HARM|Fatal Python|met a fault|lost its (witness|relay)"
    r"|Assertion failed|Exception in thread initwatch|could not be logged"
)
_PR_SET_CHILD_SUBREAPER = 36


def plan_of(seed, seconds, has_torch):
    chance, ending = random.Random(seed), list(ENDINGS)[seed % len(ENDINGS)]
    return {
        "seed": seed,
        "ending": ending,
        "seconds": seconds or chance.choice([0, 0.05, 0.3, 1]) * chance.random(),
        "habits": [habit for habit in HABITS if chance.random() < 0.6],
        "torch": chance.random() < 0.25 and has_torch and ending != "ctrl-c",  # Its import cannot bear one.
        "native": chance.random()
        < 0.3,  # It spends its time in long native calls, which the witness samples.
        "witness": chance.choice(["process", "process", "thread"]),
        "monitor": chance.choice([None, "Monitor", "Monitor", "run"]),
        "pauses": [party for party in PARTIES if chance.random() < 0.35],
        "signals": [name for name in SIGNALS if chance.random() < 0.2],
    }


def is_ours(process, folder):
    with contextlib.suppress(psutil.Error):
        return any(part.endswith(f"{folder}/__main__.py") for part in process.cmdline())


def members(party, rank, started):
    """`started` is `initwatch run` or the rank. This process has the Monitor, and adopts the relay."""
    everyone = psutil.Process().children(recursive=True)
    monitor = (
        [psutil.Process()] if started.pid == rank else [each for each in everyone if each.pid == started.pid]
    )
    return {
        "rank": [each for each in everyone if each.pid == rank],
        "witness": [each for each in everyone if is_ours(each, "_witness")],
        "relay": [each for each in everyone if is_ours(each, "relay")],
        "monitor": monitor,
        "all": [*everyone, *monitor],
    }[party]


def pause(party, rank, started, seconds):
    if party == "monitor's GIL":
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    elif pids := " ".join(str(each.pid) for each in members(party, rank, started)):
        # From a shell, since this very process may be among them.
        subprocess.run(
            f"kill -STOP {pids}; sleep {seconds:.3f}; kill -CONT {pids}", shell=True, capture_output=True
        )


def pester(rank, started, plan):
    """Pauses each party, signals the whole tree, and presses Ctrl-C when the time is up."""
    chance, until = random.Random(plan["seed"]), time.monotonic() + plan["seconds"]
    while (troubles := plan["pauses"] + plan["signals"]) and time.monotonic() < until:
        time.sleep(chance.random() * min(plan["seconds"], 3) / 4)
        if (trouble := chance.choice(troubles)) in PARTIES:
            longest = chance.choice([0.2, 0.2, 0.2, min(plan["seconds"], 8)])
            pause(trouble, rank, started, chance.random() * longest)
        else:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.Signals[trouble])
    if plan["ending"] == "ctrl-c":
        time.sleep(max(until - time.monotonic(), 0))
        os.kill(rank, signal.SIGINT)


def orphans():
    """This process adopts whatever a rank leaves."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return psutil.Process().children(recursive=True)


def judge(found, plan, text):
    """What is wrong with the monitor's last state, and whether a pause has kept the ending from it."""
    state = ENDINGS[plan["ending"]][1]
    if state is None or found == state:
        return [], False
    # A witness that is a thread, or gave way to one when it was stopped, may not have got a word out.
    is_mute = plan["witness"] == "thread" or "the monitor has not yet heard" in text
    was_paused = bool({"relay", "monitor", "monitor's GIL", "all"} & set(plan["pauses"]))
    if found == "ready" or not (is_mute or (was_paused and found != "failed")):
        return [f"the monitor says {found}, not {state}"], False
    return [], not is_mute


def last_state(monitor, plan, text):
    wrong, unheard = judge("starting", plan, text)
    return monitor.poll(PATIENCE if wrong else 5 if unheard else 0).state


def start_up(python, plan):
    """What went wrong, how many dumps were taken, and whether the ending went unheard."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    status, harms, unheard = ENDINGS[plan["ending"]][0], [], False
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "dumps").write_bytes(bytes(8))
        monitor, prefix, log = None, [], Log()
        if plan["monitor"] == "Monitor":
            monitor = stack.enter_context(initwatch.Monitor(1, stall_warn_sec=0.05, logger=log))
        elif plan["monitor"] == "run":
            prefix = [
                python,
                "-m",
                "initwatch",
                "run",
                "--stall-warn-sec",
                "0.05",
                "--report-dir",
                folder,
                "--",
            ]
        told = json.dumps({**plan, "counter": str(folder / "dumps")})
        started = subprocess.Popen(
            [*prefix, python, "-u", ROOT / "tests/harm/victim.py", told],
            env={**clean_environ(), **(monitor.env() if monitor else {})},
            bufsize=0,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        output = started.stdout.readline()
        rank = int(output.split()[1]) if output.startswith(b"begun") else started.pid
        (pestering := threading.Thread(target=pester, args=(rank, started, plan))).start()
        try:
            output += started.communicate(timeout=plan["seconds"] + PATIENCE * (1 + 4 * plan["torch"]))[0]
            harms += [f"status {started.returncode}, not {status}"] * (started.returncode != status)
            pestering.join()
            text = output.decode(errors="replace")
            if monitor and not harms:
                harms, unheard = judge(last_state(monitor, plan, text), plan, text)
                monitor.close()
            elif prefix and not harms:
                harms, unheard = judge(json.loads((folder / "report.json").read_text())["state"], plan, text)
            until(lambda: harms or not orphans(), lambda: f"{orphans()} to end")
        except (subprocess.TimeoutExpired, AssertionError) as error:
            output += getattr(error, "output", None) or b""
            harms.append("it hung" if started.poll() is None else f"it left {orphans()}")
            for process in orphans():
                dump = [BIN / "py-spy", "dump", "--pid", str(process.pid)]
                output += subprocess.run(dump, capture_output=True).stdout[:1500]
                with contextlib.suppress(psutil.Error):
                    process.kill()
        pestering.join()
        text = "\n".join([output.decode(errors="replace"), *log.matching(_HARM)])
        harms += [line for line in text.splitlines() if _HARM.search(line)][:3]
        dumps = int.from_bytes((folder / "dumps").read_bytes(), sys.byteorder)
    return [f"{harms} on {python} with {plan}\n{text[-3000:]}"] * bool(harms), dumps, unheard


def installed(pythons, folder):
    """By version: this interpreter, and each of the others with initwatch in a new environment."""
    found = {"{}.{}".format(*sys.version_info): sys.executable}
    for python in pythons:
        ask = [python, "-c", "import sys; print(*sys.version_info[:2], sep='.', end='')"]
        try:
            version = subprocess.run(ask, capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            print(f"{python} does not run here, and is left out")
            continue
        if version not in found:
            subprocess.run([python, "-m", "venv", f"{folder}/{version}"], check=True)
            found[version] = f"{folder}/{version}/bin/python"
            subprocess.run([found[version], "-m", "pip", "install", "-qq", ROOT], check=True)
    return dict(sorted(found.items()))


def soak(pythons, startups, dumps, seed):
    """Short startups first, and then long ones until there are dumps enough."""
    has_torch, running, harms = importlib.util.find_spec("torch") is not None, {}, 0
    started, taken, workers = collections.Counter(), collections.Counter(), 2 * os.cpu_count()
    unheard = 0
    with ProcessPoolExecutor(2 * workers, multiprocessing.get_context("spawn")) as pool:
        while True:
            # Long ones mostly sleep, so more of them fit.
            while len(running) < (
                workers if started.total() < startups else 2 * workers * (taken.total() < dumps)
            ):
                short, number = started.total() < startups, started.total()
                version = list(pythons)[number // len(ENDINGS) % len(pythons)] if short else None
                version = version or random.Random(seed + number).choice(list(pythons))
                seconds = 0 if short else min((dumps - taken.total()) / 200 + 1, 20)
                plan = plan_of(seed + number, seconds, has_torch and pythons[version] == sys.executable)
                running[pool.submit(start_up, pythons[version], plan)] = version
                started[version] += 1
                if number and not number % 100:
                    print(f"{number} startups, {taken.total()} dumps", flush=True)
            if not running:
                break
            for finished in wait(running, return_when=FIRST_COMPLETED).done:
                wrong, count, was_unheard = finished.result()
                unheard += was_unheard
                taken[running.pop(finished)] += count
                harms += len(wrong)
                print(*wrong, end="\n" * len(wrong), flush=True)
    for version in pythons:
        print(f"Python {version}: {started[version]} startups, {taken[version]} dumps")
    print(f"{started.total()} startups and {taken.total()} dumps; {harms} went wrong")
    print(f"{unheard} ended unheard while their monitor or relay was paused")
    return harms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--startups", type=int, default=1000)
    parser.add_argument("--dumps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("pythons", nargs="*", metavar="OTHER_PYTHON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="initwatch-soak-") as environments:
        pythons = installed(options.pythons, environments)
        sys.exit(bool(soak(pythons, options.startups, options.dumps, options.seed)))
