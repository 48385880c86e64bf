"""The monitor: collects the snapshots of all ranks, has them diagnosed, and logs and saves the verdict.

One startup of one set of ranks is a `world`. It keeps a `roster` of the ranks, decides by the rules in `outcome`
when the startup is over, and logs when the `announcer` says so. These take the time as an argument, so tests can
use a fake clock. `poller` is the thread that feeds worlds from the network, and its lock guards all of them.

The public `Monitor` watches one world. Under `initwatch run` a command may start several: `job` sorts the ranks
into worlds by their `origin`, each world is an `attempt`, and `command_end` settles them when the command exits.
"""
