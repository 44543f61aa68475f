#include "supervisor/service/attempt.h"

#include <array>
#include <cmath>

#include "base/json.h"

namespace stoker {

Json to_json(const Phases& phases) {
  const auto rounded_ms = [](Duration time) { return std::round(to_ms(time) * 100) / 100; };
  Json json{{"ms", rounded_ms(phases.total())}, {"phases", Json::object()}};
  for (const auto& [name, time] : phases.list()) json["phases"][name] = rounded_ms(time);
  return json;
}

Json to_json(const Attempt& attempt) {
  constexpr std::array kCauses{"start", "death", "restart", "scale", "upkeep", "wake", "migrate"};
  Json json{{"route", to_string(attempt.route)}};
  json.update(to_json(attempt.phases));
  json["skipped"] = Json::object();
  for (const auto& [route, why] : attempt.skipped) json["skipped"][std::string(to_string(route))] = why;
  json["snapshot"] = attempt.snapshot.empty() ? Json() : Json(attempt.snapshot);
  if (attempt.repaired_bytes) json["repaired_bytes"] = *attempt.repaired_bytes;
  json["cause"] = kCauses.at(static_cast<size_t>(attempt.cause));
  json["replaces"] = attempt.replaces == 0 ? Json() : Json(attempt.replaces);
  return json;
}

}  // namespace stoker
