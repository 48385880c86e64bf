"""From the evidence on one thread to what it waits for. Pure.

Each source of evidence makes its claims without asking the others: `from_frames` by the rules in `rules`,
`from_source` from the running line, `from_kernel` from the system call, and `from_native` from the native frames.
`resolve` chooses among them. `from_ledger` then says which collective a wait is for, by the ledger that
`flight_recorder` has made.
`errors` reads the exceptions of other libraries.

`rules` and `frame_facts` also load in the rank, so they use the standard library only.
"""
