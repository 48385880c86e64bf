"""Follows a process over time, for the witness and for `attach` alike."""
