"""A notebook server for test_differential.py. Only a child imports the library, and a manager holds the notes."""

import multiprocessing
import os
from pathlib import Path

from answering import serve


def library_version():
    import library

    return library.VERSION


def add(note):
    if note:
        notes.value += note
        Path("data/notes").write_text(notes.value)
    return ["CODE-0000", pool.apply(library_version), os.environ["SETTING"], notes.value]


if __name__ == "__main__":
    notes = multiprocessing.get_context("fork").Manager().Value(str, Path("data/notes").read_text())
    pool = multiprocessing.get_context("spawn").Pool(1)
    add("")
    serve(add)
