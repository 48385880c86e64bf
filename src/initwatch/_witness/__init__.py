"""The witness: watches one rank from beside it, and tells the monitor. It only ever reads from the rank.

It runs as the rank's child process (`__main__`), or as one of its threads (`inside`). Either way
`witness` has the loop, and uses the rest:

    sampler_thread    gathers evidence: the rank's stacks, and what the kernel says
    snapshot_builder  joins the latest sample with the shared state into a snapshot
    monitor_client    sends snapshots until the monitor has them
    fallback_report   writes to stderr when the rank or the monitor cannot report
    waiting           sleeps until any of those has something to do
"""
