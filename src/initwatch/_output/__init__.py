"""Turns a report into text, a live table, a page or a trace. Nothing here reads a clock or probes a process.

A report may come from a newer initwatch, so its causes can be any string. Ask `overview.finding_state` for
the state of a finding, and escape a cause like any other text from outside.
"""
