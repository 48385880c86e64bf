"""`initwatch attach`: what a witness would have seen, gathered from outside a job that was never armed.

`search` lists the processes, `roles` tells the ranks among them, `stakeout` watches those, and
`conclusion` makes the report. `roles` and `conclusion` are pure. Nothing here signals or pauses a process.
"""
