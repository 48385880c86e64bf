"""What runs in the job's own process: `api` arms it, and the `watcher` keeps its deadline and reads its stacks.

`hooks` arms it under `initwatch run`, `ray` under Ray, and `pytest_plugin` watches the ranks that tests start.

But for the pytest plugin, it uses the standard library only, and little of that, to keep `import initwatch` cheap.
Everything is imported before the watcher starts, and nothing here opens a file afterwards, because the file system
may be what hangs.
"""
