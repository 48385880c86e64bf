"""What probes, alerts and scripts read: metrics, the --on-stall command and the termination log.

The monitor's thread only hands a report over. Whatever may be slow or may fail runs on another thread.
"""
