"""Searches for programs on which compiled and eager code differ.

`sweep` takes its programs from torch's own tables (`entries`), and `programs` makes them up (`generator`).
Both are judged by `verdicts` and share the command line in `runner`.
"""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
