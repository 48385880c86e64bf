"""Sources of evidence: what is read of one process, and what each reading claims.

`sampler` has the list of sources and takes a look by running them in order. `look` says what a source is. A source
reaches the clock and the operating system only through the look's `reader`, which calls the probes in `system`. So
a look can be recorded and taken again with no process, and a probe that fails or hangs costs only its own evidence.

Sources draw no verdict. They report what a thread is in, and they report progress to the look's `History`: a signal
has advanced, or is unknown, or else it is still. `_diagnosis.progress` decides which of that counts.
"""
