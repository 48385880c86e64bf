"""Threads, waits and files that every other package may use. Standard library only: it loads in the rank."""
