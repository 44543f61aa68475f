#pragma once

// The layout of the file kReportedCalls, which a watched program's processes share with the init. This header is both C
// and C++. All of it is zero in a restored copy.

#include <stdint.h>  // NOLINT(modernize-deprecated-headers)

enum { kKnownCalls = 1 << 15, kCallNotes = 2048, kNotedPathBytes = 336 };

// Only a process makes a note, and only the init frees it.
enum { kNoteIsFree, kNoteIsBegun, kNoteIsReady };

// A call that changes nothing and that did not wait for the init, with what its path led to just before it.
struct CallNote {
  uint32_t state;
  int32_t call;   // its number as a system call
  uint32_t mode;  // 0 if the path was missing
  uint64_t inode;
  uint64_t bytes;
  int64_t modified_ns;
  char path[kNotedPathBytes];  // absolute
};

struct ReportedCalls {
  uint32_t takes_notes;  // the init sets this while it reads them
  uint64_t notes_begun;
  struct CallNote notes[kCallNotes];  // a ring
  // Each is the hash of a call and its path, with the lowest bit set if the path was missing. A call that loses its
  // place is only reported again.
  uint64_t known[kKnownCalls];
};
