"""Real hangs, made with real processes: what `initwatch demo` shows, and the first part of the test corpus.

This is the only code in initwatch that signals a rank, and it signals only ranks that it has started itself.
"""
