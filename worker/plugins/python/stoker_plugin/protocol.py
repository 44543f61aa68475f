"""How a stream's journal travels between an engine and the supervisor.

Each event is preceded by the comment `: stoker RECORDS`, with JSON values that commas separate. The supervisor takes
the comments out, and gives a successor the records of all the events that it has delivered, as one list in the
request's body. After an event that has no comment, the stream cannot be continued.
"""

HEADER = "stoker-journal"  # "start" or "resume"; the supervisor lets no client send it
MEMBER = "stoker_journal"
LONGEST_EVENT = 200_000  # in characters: the supervisor holds back up to 1 MiB


class Recorder:
    def __init__(self) -> None:
        self.pending: list[str] = []  # the records for the next event
        self._recording = True

    def annotate(self, event: str) -> str:
        """An event that has no records gets `null`."""
        records = ",".join(self.pending) or "null"
        self.pending.clear()
        self._recording = self._recording and len(event) + len(records) <= LONGEST_EVENT
        return f": stoker {records}\n{event}" if self._recording else event


def is_part_of_answer(event: str) -> bool:
    """The other events are errors, and the end."""
    return event.startswith('data: {"id":')


def changed(what: str) -> ValueError:
    return ValueError(f"the stream cannot be continued, because its {what} has changed")
