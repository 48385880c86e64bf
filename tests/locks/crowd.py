"""Several processes take one lock again and again, and note when they find another inside."""

_TAKER = """
import time
inside, overlaps = os.environ["INSIDE"], 0
input("ready\\n")
for _ in range(int(os.environ["ROUNDS"])):
    with initwatch.file_lock(path):
        try:
            os.mkdir(inside)
        except FileExistsError:
            overlaps += 1
        else:
            time.sleep(0.001)
            os.rmdir(inside)
print("overlaps", overlaps)
"""


def overlaps(peers, takers, inside, rounds, before=lambda: None):
    """`takers` gives each one's path and options. `before` runs once all are about to begin."""
    jobs = [peers.start(_TAKER, path, INSIDE=inside, ROUNDS=rounds, **options) for path, options in takers]
    for job in jobs:
        job.expect("^ready")
    before()
    for job in jobs:
        job.tell()
    return sum(int(job.finish().rpartition("overlaps ")[2]) for job in jobs)
