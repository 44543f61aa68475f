#include "supervisor/process/account.h"

#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

// The largest number is left out: to the kernel it means "no change".
std::optional<uint32_t> to_id(std::string_view text) {
  const int64_t number = to_number(text).value_or(-1);
  if (number < 0 || number >= UINT32_MAX) return std::nullopt;
  return static_cast<uint32_t>(number);
}

// An entry of the user or group database, and the memory that it points into.
template <typename Record>
class Entry {
 public:
  template <typename Key>
  bool look_up(int (*find)(Key, Record*, char*, size_t, Record**), Key key) {
    Record* found = nullptr;
    int code = 0;
    while ((code = find(key, &record_, text_.data(), text_.size(), &found)) == ERANGE) text_.resize(2 * text_.size());
    if (code != 0 && code != ENOENT && code != ESRCH) fail("cannot look up {}: {}", key, errno_text(code));
    return found != nullptr;
  }

  const Record* operator->() const { return &record_; }

 private:
  Record record_{};
  std::vector<char> text_ = std::vector<char>(1024);
};

uint32_t find_group(const std::string& name) {
  Entry<group> entry;
  if (entry.look_up(::getgrnam_r, name.c_str())) return entry->gr_gid;
  const std::optional<uint32_t> id = to_id(name);
  if (!id) fail_input("this host has no group \"{}\"", one_line(name));
  return *id;
}

std::vector<uint32_t> ascending(std::vector<uint32_t> ids) {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

std::vector<uint32_t> groups_of(const char* user, uint32_t group) {
  std::vector<uint32_t> groups(1);
  int count = 1;
  while (::getgrouplist(user, group, groups.data(), &count) < 0) groups.resize(count);
  groups.resize(count);
  return ascending(std::move(groups));
}

// A user who is that already needs no privilege.
void switch_to(const Credentials& credentials) {
  const auto& [user, group, groups] = credentials;
  const bool is_own = user == ::getuid() && group == ::getgid();
  if ((::setgroups(groups.size(), groups.data()) == 0 || is_own) && ::setresgid(group, group, group) == 0 &&
      ::setresuid(user, user, user) == 0) {
    return;
  }
  if (errno == EPERM) fail_input("Stoker lacks the privilege to change user; run it as root, or leave `user` out");
  fail_input("cannot take {}: {}", credentials.describe(), errno_text(errno));
}

using Capabilities = std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3>;

Capabilities own_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  Capabilities sets{};
  if (::syscall(SYS_capget, &header, sets.data()) != 0) fail_errno("cannot read this process's capabilities");
  return sets;
}

void set_capabilities(const Capabilities& sets) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  if (::syscall(SYS_capset, &header, sets.data()) != 0) fail_errno("cannot set this process's capabilities");
}

}  // namespace

std::string Credentials::describe() const {
  std::vector<std::string> numbers;
  numbers.reserve(groups.size());
  for (const uint32_t id : groups) numbers.push_back(std::to_string(id));
  return formatted("uid {}, gid {} and groups {}", user, group, groups.empty() ? "none" : join(numbers, ", "));
}

Account find_account(const std::string& text) {
  const size_t colon = text.find(':');
  const std::string name = text.substr(0, colon);
  const std::optional<uint32_t> id = to_id(name);
  Entry<passwd> entry;
  const bool known = entry.look_up(::getpwnam_r, name.c_str()) || (id && entry.look_up(::getpwuid_r, *id));
  if (!known && !id) fail_input("this host has no user \"{}\"", one_line(name));

  Account account = known ? Account{entry->pw_name, entry->pw_dir, {entry->pw_uid, entry->pw_gid}}
                          : Account{name, "/", {id.value(), id.value()}};
  Credentials& credentials = account.credentials;
  if (colon != std::string::npos) credentials.group = find_group(text.substr(colon + 1));
  credentials.groups = known ? groups_of(entry->pw_name, credentials.group) : std::vector{credentials.group};
  return account;
}

Credentials credentials_of(pid_t pid) {
  const std::string status = read_proc(pid, "status");
  const auto real_id = [&](std::string_view key) {
    const std::optional<uint32_t> id = to_id(split(value_after(status, key), '\t').front());
    if (!id) fail("process {} has ended", pid);
    return *id;
  };
  std::vector<uint32_t> groups;
  for (const std::string_view word : split(value_after(status, "Groups:"), ' ')) {
    if (const std::optional<uint32_t> id = to_id(word)) groups.push_back(*id);
  }
  return {real_id("Uid:"), real_id("Gid:"), ascending(std::move(groups))};
}

void drop_privileges(const Credentials& credentials) {
  // Where the bounding set may not be emptied, no_new_privs is enough.
  for (int capability = 0; ::prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;) ++capability;
  switch_to(credentials);
  set_capabilities({});
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0) fail_errno("cannot forbid new privileges");
}

void change_user_keeping_capabilities(const Credentials& credentials) {
  Capabilities sets = own_capabilities();
  for (__user_cap_data_struct& set : sets) set.inheritable = set.permitted;
  ::prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0);
  switch_to(credentials);
  set_capabilities(sets);
  for (int capability = 0; ::prctl(PR_CAPBSET_READ, capability, 0, 0, 0) >= 0; ++capability) {
    ::prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0, 0);  // refused for those that it lacks
  }
}

bool can_read_limits_of(const Credentials& credentials) {
  return (own_capabilities()[CAP_TO_INDEX(CAP_SYS_RESOURCE)].effective & CAP_TO_MASK(CAP_SYS_RESOURCE)) != 0 ||
         (credentials.user == ::getuid() && credentials.group == ::getgid());
}

// These two use the system calls, since the C library would change every thread. The thread keeps its real ids, or that
// user could signal the process through it.
bool act_as(const Credentials& credentials) {
  const auto& [user, group, groups] = credentials;
  return ::syscall(SYS_setgroups, groups.size(), groups.data()) == 0 && ::syscall(SYS_setresgid, -1, group, -1) == 0 &&
         ::syscall(SYS_setresuid, -1, user, -1) == 0;
}

void with_file_rights_of(const Credentials& credentials, const std::function<void()>& work) {
  std::async(std::launch::async, [&] {
    const auto& [user, group, groups] = credentials;
    if (::syscall(SYS_setgroups, groups.size(), groups.data()) != 0) fail_errno("cannot act as user {}", user);
    ::syscall(SYS_setfsgid, group);
    ::syscall(SYS_setfsuid, user);
    if (std::cmp_not_equal(::syscall(SYS_setfsuid, user), user)) fail("cannot act as user {}", user);
    set_capabilities({});
    work();
  }).get();
}

}  // namespace stoker
