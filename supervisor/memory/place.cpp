#include "supervisor/memory/place.h"

#include <algorithm>
#include <functional>

#include "base/text.h"

namespace stoker {
namespace {

std::vector<std::string> each_of(const Devices& devices, std::string (Place::*text)() const) {
  std::vector<std::string> texts;
  for (const Place& place : devices) texts.push_back(std::invoke(text, place));
  return texts;
}

}  // namespace

std::string names_of(const Devices& devices) { return join(each_of(devices, &Place::name), ","); }
std::vector<std::string> keys_of(const Devices& devices) { return each_of(devices, &Place::key); }

std::vector<std::string> uuids_of(const Devices& devices) {
  std::vector<std::string> uuids = each_of(devices, &Place::gpu_uuid);
  std::erase(uuids, "");
  return uuids;
}

std::optional<size_t> index_of(const Place& place, const Devices& devices) {
  const auto found = std::ranges::find(devices, place.key(), &Place::key);
  return found != devices.end() ? std::optional<size_t>(found - devices.begin()) : std::nullopt;
}

}  // namespace stoker
