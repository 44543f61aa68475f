"""A notebook server for test_differential.py, under gunicorn."""

import os
from pathlib import Path

import library
from fastapi import FastAPI

app = FastAPI()
notes = Path("data/notes").read_text()


@app.get("/{note:path}")
def add(note: str):
    global notes
    if note:
        notes += note
        Path("data/next").write_text(notes)
        Path("data/next").replace("data/notes")
    return ["CODE-0000", library.VERSION, os.environ["SETTING"], notes]
