"""initwatch beside its peers, on the same hangs in one run. docs/measurements.md states the rules.

`watching` and `rank` run inside the job; `trial` runs one job; `scoring` reads its text and does no I/O.
"""
