"""Reads logs into evidence for the diagnosis, in one pass and in bounded memory. Nothing here names a culprit.

Reading. `lines` turns bytes into text, `line_numbers` and `splicing` undo what a viewer or a launcher did to it, and
`scanning` picks the lines that may matter. `prefixes`, `json_lines` and `captions` say who wrote a line. `reader`
hands it on: to `stacks`, by the patterns in `formats` and the state in `writers`; to `messages`, which makes
`facts`; or to `records`, for initwatch's own. `flight_recorder` reads whole files. `processes` keeps the results.

Putting together, led by `merging`. `dumps` and `torchrun` settle what counts of each process, and `numbering` gives
it its rank, first by its `labels`. `snapshots` and `from_records` take in the stacks and our own records, and
`partial` finds the stacks that are cut off. `evidence` fills in a `roster` from the facts: through `ledgers` and
`errors` for timeouts, `communicators` and `steps` for progress lines, and last `silence`. `groups` turns ranks
within a group into global ones.
"""
