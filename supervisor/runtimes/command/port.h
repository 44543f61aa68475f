#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/fd.h"

namespace stoker {

// A free loopback port, kept from other supervisors for as long as this lives. It lies below the range from which
// outgoing connections take theirs, so it stays free while a slow program starts.
class Port {
 public:
  Port();
  Port(uint16_t number, UniqueFd claim) : number_(number), claim_(std::move(claim)) {}

  uint16_t number() const { return number_; }
  int claim() const { return claim_.get(); }

  // Replaces each "${PORT}".
  std::string substitute(std::string_view text) const;

 private:
  uint16_t number_ = 0;
  UniqueFd claim_;
};

// A datagram socket with that name in the abstract namespace, or no descriptor if the name is taken.
UniqueFd bind_abstract(const std::string& name);

}  // namespace stoker
