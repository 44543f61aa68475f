#pragma once

#include "base/clock.h"
#include "base/json.h"
#include "supervisor/instance/context.h"

// What a supervisor leaves to the program that it execs: JSON whose strings may hold any bytes, and descriptors.

namespace stoker {

// Keys may be added at will, and a struct's `fields` at their end, as long as the reader can do without them. The
// number must grow for any other change, and also when an engine of one release cannot work beside those of the next:
// a change of protocol or of a region's layout.
inline constexpr int kInheritanceFormat = 2;

// A struct whose static `fields(self)` ties its members becomes an array.
template <typename T>
concept HasFields = requires(T& value) { T::fields(value); };

template <HasFields T>
void to_json(Json& json, const T& value) {
  json = std::apply([](const auto&... field) { return Json::array({Json(field)...}); }, T::fields(value));
}

template <HasFields T>
void from_json(const Json& json, T& value) {
  size_t index = 0;
  std::apply([&](auto&... field) { ((index < json.size() ? void(json[index++].get_to(field)) : void()), ...); },
             T::fields(value));
}

// The GPUs and the shared regions.
Json serialize(const Host& host, const KeepFd& keep);
void inherit(Host& host, const Json& saved, const TakeFd& take);

// Inheriting one starts no process.
Json serialize(const Placement& placement, const KeepFd& keep);
void inherit(Placement& placement, Host& host, const Json& saved, const TakeFd& take);

}  // namespace stoker

// The steady clock is the same for every process, so an Instant keeps its meaning across the exec.
template <typename Time>
  requires std::same_as<Time, stoker::Duration> || std::same_as<Time, stoker::Instant>
struct nlohmann::adl_serializer<Time> {
  static void to_json(stoker::Json& json, Time time) { json = (time - Time()).count(); }
  static void from_json(const stoker::Json& json, Time& time) { time = Time() + stoker::Duration(json.get<int64_t>()); }
};
