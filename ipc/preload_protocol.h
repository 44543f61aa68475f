#pragma once

// What the supervisor and the library that it preloads into a command agree on. This header is both C and C++.
//
// They share a folder in the sandbox's private /dev/shm, which is saved and restored with the snapshot.

static const char* const kOwnFolder = "/dev/shm/.stoker";

// A thread asks for this path just before Python's import system lists a folder.
static const char* const kImportAnnouncement = "/dev/shm/.stoker/importing";

// The init is not told of a call that has this in the place of a folder's descriptor. With an absolute path the kernel
// ignores that argument.
static const int kUnreportedFolder = -0x5701ce;

// In this file the processes tell the init of calls, and remember which it has heard of; see reported_calls.h.
static const char* const kReportedCalls = "/dev/shm/.stoker/reported";
static const unsigned kReportedCallsBytes = 1 << 20;

// This exists if the program may be copied. A restore makes a link here for each listener that it had to move.
// "port-5555" leads to the new port's number. "name-" and the hexadecimal bytes of a Unix socket's name lead to the new
// name, with @ for an abstract one's zero.
static const char* const kMovedFolder = "/dev/shm/.stoker/moved";

// The library puts this in the upper half of a call's first argument, which the kernel ignores, to say that the init
// need not redirect the call. The init does not note such a connect() either, unless its length is negated: the library
// first makes that call, which fails without effect, and so can be made again if a signal interrupts it.
static const unsigned kByLibrary = 0x5701ce;

// A process with random generators has a thread of this name. At this signal the thread reseeds them, and then ends.
static const char* const kReseedThread = "stoker-reseed";
static const int kReseedSignal = 61;
