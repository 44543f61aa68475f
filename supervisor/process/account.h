#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <tuple>
#include <vector>

// The user that a worker runs as.

namespace stoker {

struct Credentials {
  uint32_t user = 0;
  uint32_t group = 0;
  std::vector<uint32_t> groups;  // supplementary, ascending

  bool operator==(const Credentials&) const = default;
  static auto fields(auto& m) { return std::tie(m.user, m.group, m.groups); }

  std::string describe() const;  // "uid 1000, gid 1000 and groups 44, 1000"
};

struct Account {
  std::string name;
  std::string home;
  Credentials credentials;
};

// Of "USER" or "USER:GROUP", each a name or a number. A number need not be in the host's database; without a group it
// is then its own. Throws a bad-input Error. It may wait for a directory server.
Account find_account(const std::string& text);

Credentials credentials_of(pid_t pid);

// Makes a process of one thread that user for good: it has no capabilities, and can gain none.
void drop_privileges(const Credentials& credentials);

// Makes it that user, but with the capabilities that it has, which the programs that it runs keep too.
void change_user_keeping_capabilities(const Credentials& credentials);

// Whether this process may read the resource limits of a process that has these credentials.
bool can_read_limits_of(const Credentials& credentials);

// Gives the calling thread that user's effective ids, and so only that user's rights. False if it may not.
bool act_as(const Credentials& credentials);

// Runs `work` on a thread that has only that user's rights to files, and waits for it.
void with_file_rights_of(const Credentials& credentials, const std::function<void()>& work);

}  // namespace stoker
