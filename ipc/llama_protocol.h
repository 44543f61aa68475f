#pragma once

// Between the supervisor and the library that it preloads into llama-server. This header is C.
//
// The supervisor puts entries with a bias of 0, which change nothing, at the start of a request's `logit_bias`. Their
// token ids spell kStokerDrawMark, the name of a socket, a key, and the number of samplers that have drawn before. For
// each of those samplers follow the number of its draws, and the tokens. A number takes eight entries, one for each
// byte, the lowest first.

#include <stdint.h>

static const uint64_t kStokerDrawMark = 0x317772646b6f7473;

// An abstract datagram socket. Its name follows, as 16 hexadecimal digits.
#define STOKER_DRAW_SOCKET "stoker-draws-"

// Sent for each new draw, including one that a grammar then rejects.
struct StokerDraw {
  uint64_t key;
  uint32_t sampler;  // a request has one for each choice; they are numbered as they are made
  uint32_t position;
  int32_t token;
};
