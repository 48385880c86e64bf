"""Says which process and which rank wrote what, once the whole log has been parsed.

`dumps` settles what counts of each process, and `torchrun` adds the endings that the launcher has logged.
`numbering` leads: it gives each process its rank, first by its `labels`, with a note where that is a guess.
"""
