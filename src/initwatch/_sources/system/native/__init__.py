"""The native frames of another process's thread, read without pausing it and without ptrace. x86-64 only.

    registers  where a thread is: from /proc if it is blocked, and from the kernel's sampler if it runs
    elf        a library's unwind entries and symbols, read piece by piece from its file
    unwind     from one frame's registers to its caller's
    stack      joins the three

`nccl_recorder` uses `elf` too, to find torch's flight recorder in a rank's memory.

The readers that exist pause their target, and leave it stopped if they are killed. The ELF libraries parse whole
tables, which is too slow and too large for libtorch: docs/contributing.md has the figures.
"""
