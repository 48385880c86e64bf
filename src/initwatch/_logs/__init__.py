"""Reads logs into evidence for the diagnosis, in one pass and in bounded memory. Nothing here names a culprit.

`parse` turns text into each writer's stacks and facts, `identify` says which rank each writer is, and `infer`
says what that shows of each rank. Each may import only those before it.
"""
