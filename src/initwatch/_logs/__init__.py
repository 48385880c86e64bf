"""Reads stack dumps and initwatch's own records out of logs, in one pass and in bounded memory.

`lines` turns bytes into lines, `prefixes` says who wrote a line, `formats` what it is, `reader` keeps each
process's latest dump, and `numbering` makes ranks of the processes. It draws no conclusions.
"""
