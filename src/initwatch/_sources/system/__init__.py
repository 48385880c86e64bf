"""Single readings from the operating system about a pid or a path. Probes only read, and draw no conclusions.

A probe raises OSError when it cannot answer. Those that touch a file system or a process's memory can hang, and
their docstrings say so: a source calls those under the reader's time limit.
"""
