"""What runs in the job's own process: the deadline, the watcher, phases, stacks, HangDetector.

Standard library only, and little of that, to keep `import initwatch` cheap. Everything is imported before
the watcher starts, and nothing here opens a file afterwards, because the file system may be what hangs.
"""
