"""From the evidence on one thread to what it waits for. Pure.

Each source of evidence makes its claims without asking the others: `from_frames` by the rules in `rules`,
`from_source` from the running line, and `from_kernel` from the system call. `resolve` chooses among them.
`errors` reads the exceptions of other libraries.

`rules` and `frame_facts` also load in the rank, so they use the standard library only.
"""
