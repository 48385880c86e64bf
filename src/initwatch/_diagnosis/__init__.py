"""From snapshots to findings. Pure: no clock and no I/O.

Theory of operation. In a job that hangs, most processes wait for some other, and a few wait for nobody in the
job. Those few are the culprits. So the diagnosis finds out who waits for whom, and follows that to its ends.

    recognise  `_diagnosis.waits`     Each source of evidence claims what a thread waits for, with a basis.
    resolve    `_diagnosis.waits`     One table chooses among the claims on a thread.
    summarise  `summary`    Of each process: the thread that holds it up (`focus`), and whether it advances
                            (`work`).
    link       `graph`      The wait-for graph, whose nodes are processes and collectives.
    find roots `roots`      Its ends, and the sets that wait only for each other (`cycles`, `ledgers`).
                            Before that: who died first (`endings`), who keeps a group from forming (`rendezvous`).
                            For a log, `logged` weighs the ranks that have ended or are absent.
    name       `causes`     A table of causes, each with the coverage that it needs.
    describe   `describe`   Turns each `Diagnosis` into sentences. No other stage has or reads English.

`verdict.diagnose` runs the stages. Two rules hold throughout.

Evidence has a strength. A function's name is a weaker sign than a library's frame, and the kernel's word is
stronger than both. A finding that rests on names, source text or a majority alone is marked `inferred`.

What nobody looked at proves nothing. A live job, an attached one and a log differ only in their `Coverage`. A
cause is named only if the coverage could have shown otherwise: in a log, a stale lock and a healthy build have
the same frames. A rank that was not observed is never blamed, and nor is one that may be waiting for it.
"""
