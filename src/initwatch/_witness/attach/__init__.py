"""`initwatch attach`: gathers from outside what a witness would have seen, for a job that was never armed.

`observation` runs the steps: `search` lists the processes, `_sources.outside` samples each,
`_sources.roles` picks out the ranks, and `conclusion` makes the report. The last two do no
I/O. Nothing here signals or pauses a process of the job.
"""
