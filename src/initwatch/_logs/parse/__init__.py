"""Turns the text of a log into stacks, facts and records, kept by the prefixes of their lines. It gives no ranks.

`lines` turns bytes into lines, `line_numbers` removes a viewer's numbers, and `scanning` picks the lines that may
matter. `prefixes`, `json_lines` and `captions` read what a line says of its writer. `reader` hands the line on: to
`stacks`, by the patterns in `formats` and the state in `writers`; to `messages`, which makes `facts`; or to
`records`, for initwatch's own. `flight_recorder` reads whole files. `processes` keeps the results.
"""
