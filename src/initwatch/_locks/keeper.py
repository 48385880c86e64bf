"""What is done for a claim while it is held, and at its end. Run as a script, this is the keeper process.

The keeper answers for one holder, which a thread cannot do while the holder is stopped or holds the GIL. It
withdraws the holder's claims when the holder dies. It imports nothing of initwatch, so as to start quickly.
"""

from __future__ import annotations

import _thread
import os
import select
import sys
import time

LINK = 3  # The keeper's socket. Each message lists all the claims that are held, with a NUL before each.


def remove(path: str) -> bool:
    """Whether the file was there."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def answer(claim: str) -> bool:
    """Removes the questions that waiters have left for this claim. Returns whether there were any."""
    folder, name = os.path.split(claim)
    token = name.partition("_")[0]
    try:
        os.utime(folder)  # Ends this host's caching of the folder, and shows life to waiters that cannot ask.
    except OSError:
        pass
    try:
        return _remove_questions(folder, f"{token}.")
    except OSError:
        return False


def withdraw(claim: str) -> bool:
    """Removes the claim, and its folder unless that is in use. Returns whether the claim was still there."""
    folder, was_there = os.path.dirname(claim), remove(claim)
    try:
        try:
            os.rmdir(folder)
        except OSError:
            _remove_questions(folder, "")  # Also those that were left for earlier holders.
            os.rmdir(folder)
    except OSError:
        pass
    return was_there


def _remove_questions(folder: str, prefix: str) -> bool:
    questions = [name for name in os.listdir(folder) if name.startswith(prefix) and _is_question(name)]
    for name in questions:
        remove(os.path.join(folder, name))
    return bool(questions)


def _is_question(name: str) -> bool:
    return [len(part) for part in name.split(".")[:-2]] == [12, 12]


def _keep(interval: float) -> None:
    claims: list[str] = []
    busy: set[str] = set()

    def answer_in_turn(claim: str) -> None:
        answer(claim)
        busy.discard(claim)

    due = time.monotonic() + interval
    while True:
        if select.select([LINK], [], [], max(due - time.monotonic(), 0) if claims else None)[0]:
            if not (message := os.read(LINK, 1 << 20)):
                break
            claims = os.fsdecode(message).split("\0")[1:]
        if time.monotonic() >= due:
            due = time.monotonic() + interval
            for claim in set(claims) - busy:  # A thread for each, so that a hung mount holds up no other.
                busy.add(claim)
                _thread.start_new_thread(answer_in_turn, (claim,))
    for claim in claims:
        try:
            withdraw(claim)
        except OSError:
            pass


def _main(name: str, interval: str) -> None:
    os.chdir("/")  # So as not to keep the job's file system busy.
    try:
        with open("/proc/self/comm", "w") as comm:
            comm.write(name)
    except OSError:
        pass
    if not os.fork():  # The holder's own os.wait() must not find us.
        _keep(float(interval))
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
