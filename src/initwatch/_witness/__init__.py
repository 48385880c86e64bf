"""The witness: watches ranks from beside them, and tells the monitor. It only ever reads from a rank.

It is one process for all of a job's ranks on a host (`__main__`), in which `host` gives each rank a thread. Or
it is a thread of the rank itself (`inside`). Either way `witness` has the loop for one rank, and uses the rest:

    lifeline          tells a rank that leaves from one that dies, and resumes a stopped witness
    sampler_thread    gathers evidence: the rank's stacks, and what the kernel says
    details           adds the ledger and the tasks of a rank that has stopped advancing
    snapshot_builder  joins the latest sample with the shared state into a snapshot
    monitor_client    sends snapshots until the monitor has them
    monitor_link      the connection that the ranks' clients share
    fallback_report   writes to stderr when the rank or the monitor cannot report
    waiting           sleeps until any of those has something to do

Under `initwatch run` one more thread watches the rest of the command: see `tree`.
"""
