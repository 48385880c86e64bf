"""The report folder, read and written. No other package knows its files; docs/reference/formats.md describes them.

`layout` names the files and says what they hold. `writer` writes one folder, `job_folder` shares it among
several worlds, and `amend` lets a witness add a death. `reader` reads a folder back, and `attempts` keeps
and lists those of earlier runs.
"""
