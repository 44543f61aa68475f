#pragma once

#include "config/config.h"
#include "supervisor/http/exchange.h"

// Who may ask: keys, origins and proxies.

namespace stoker {

// Fills in the exchange's notes on these three.
void note_access(const Config& config, Exchange& exchange);

// After note_access(): whether the request has one of the keys, or none is needed.
bool has_key(const Config& config, const Exchange& exchange);

// A browser's question whether a page may send a request. It never has a key.
bool is_preflight(const Exchange& exchange);
// Answers that the page may send what it asked to.
void allow_preflight(Exchange& exchange);

}  // namespace stoker
