"""Reads stack dumps and initwatch's own records out of logs, in one pass and in bounded memory.

`lines` turns bytes into lines, and `splicing` repairs lines that a launcher tore apart. `prefixes` says who
wrote a line, and `formats` and `records` what it holds. `reader` uses those to keep each process's latest dump
in `processes`. `numbering` then gives the processes their ranks, and `merging` joins what is known of each
rank. Nothing here diagnoses.
"""
