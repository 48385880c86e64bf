"""`initwatch attach`: gathers from outside what a witness would have seen, for a job that was never armed.

`observation` runs the steps: `search` lists the processes, the witness's loop looks at each, `_witness.roles` picks
out the ranks, and `conclusion` makes the report. Nothing here signals or pauses a process of the job.
"""
