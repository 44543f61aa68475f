#include "cli/status_view.h"

#include <algorithm>
#include <map>

#include "base/format.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/snapshot/report.h"

namespace stoker {
namespace {

using snapshot_cli::Row;
using snapshot_cli::table;

std::string text_of(const Json& value) {
  return one_line(value.is_string() ? value.get<std::string>() : to_text(value));
}

std::string field(std::string_view label, const std::string& text) { return formatted("  {:<14}{}\n", label, text); }

// In the config and the JSON, "parked" is both a route and a worker's state. People are told which.
std::string route_name(const Json& route) {
  if (route == "cold") return "cold start";
  return route == "parked" ? "parked spare" : text_of(route);
}

std::string state_name(const Json& worker) {
  return worker["state"] == "parked" ? "parked worker" : text_of(worker["state"]);
}

std::string program_field(const Json& worker) {
  const char* kind = worker.contains("model") ? "model" : "command";
  return field(kind, text_of(worker[kind]));
}

// "1.2 GiB of GPU memory, RAM (not measured yet)"
std::string render_cost(const Json& cost) {
  std::vector<std::string> parts;
  std::vector<std::string> unknown;
  for (const auto& [key, what] : {std::pair{"gpu_bytes", "GPU memory"}, {"ram_bytes", "RAM"}, {"disk_bytes", "disk"}}) {
    if (cost[key].is_null()) {
      unknown.emplace_back(what);
    } else if (cost[key] != 0) {
      parts.push_back(formatted("{} of {}", format_bytes(cost[key]), what));
    }
  }
  if (!unknown.empty()) {
    parts.push_back(join(unknown, " and ") +
                    (cost.contains("note") ? " for " + text_of(cost["note"]) : " (not measured yet)"));
  }
  return parts.empty() ? "nothing" : join(parts, ", ");
}

std::string route_field(const Json& route) {
  std::string text = formatted("{:<14}", route_name(route["route"]));
  text += route["available"] ? "available" : "not available: " + text_of(route["reason"]);
  if (const Json best = route.value("best_ms", Json()); !best.is_null())
    text += formatted("; best {:.0f} ms", best.get<double>());
  if (route.contains("cost")) text += (route["available"] ? "; costs " : "; would cost ") + render_cost(route["cost"]);
  return field("route", text);
}

// "snapshot in 412.0 ms". A wake by the route "parked" resumes the worker's own replica, and no spare.
std::string render_recovery(const Json& recovery) {
  const bool resumed = recovery["cause"] == "wake" && recovery["route"] == "parked";
  return formatted("{} in {:.1f} ms", resumed ? "resuming its replica" : route_name(recovery["route"]),
                   recovery["ms"].get<double>());
}

// "verify 20.0, criu 170.0, ..."
std::string render_phases(const Json& recovery) {
  std::vector<std::string> phases;
  for (const auto& [name, ms] : recovery["phases"].items())
    phases.push_back(formatted("{} {:.1f}", name, ms.get<double>()));
  return join(phases, ", ");
}

std::string heading(const Json& status) {
  return formatted("Stoker {}, pid {}, listening on http://{}\n", text_of(status["version"]), text_of(status["pid"]),
                   text_of(status["listen"]));
}

std::string workers_table(const Json& workers) {
  std::vector<Row> rows{
      {"WORKER", "STATE", "DEVICE", "SERVING", "STANDBYS", "PARKED SPARES", "RUNNING", "WAITING", "KV", "DEATHS"}};
  for (const Json& worker : workers) {
    const auto count = [&instances = worker["instances"]](const char* role, const char* state) {
      const auto matches = [&](const Json& each) { return each["role"] == role && each["state"] == state; };
      return std::to_string(std::count_if(instances.begin(), instances.end(), matches));
    };
    const Json kv = worker.value("kv", Json());
    rows.push_back(
        {text_of(worker["name"]), state_name(worker), text_of(worker["device"]),
         count("active", "ready") + "/" + text_of(worker["replicas"]), count("standby", "ready"),
         count("standby", "parked"), text_of(worker["requests"]["running"]), text_of(worker["requests"]["waiting"]),
         kv.is_null() ? "-" : formatted("{:.0f}%", 100 * kv["in_use"].get<double>() / kv["pages"].get<double>()),
         text_of(worker["deaths"])});
  }
  return table(rows);
}

// A bar is a region's share of all the regions on its device.
std::string regions_table(const Json& workers) {
  constexpr uint64_t kBarWidth = 20;
  std::map<std::string, uint64_t> device_bytes;
  for (const Json& worker : workers) {
    for (const Json& region : worker["regions"]) device_bytes[region["device"]] += region["bytes"].get<uint64_t>();
  }
  std::vector<Row> rows{{"DEVICE", "WORKER", "REGION", "SIZE", "SHARE"}};
  for (const auto& [device, total] : device_bytes) {
    for (const Json& worker : workers) {
      for (const Json& region : worker["regions"]) {
        if (region["device"] != device) continue;
        const uint64_t bytes = region["bytes"];
        rows.push_back({device, text_of(worker["name"]), text_of(region["name"]), format_bytes(bytes),
                        std::string(divide_up(bytes * kBarWidth, std::max<uint64_t>(total, 1)), '#')});
      }
    }
  }
  return device_bytes.empty() ? "no regions\n" : table(rows);
}

std::string recoveries_table(const Json& recoveries) {
  std::vector<Row> rows{{"RECOVERED", "WORKER", "BY"}};
  for (const Json& each : recoveries)
    rows.push_back({text_of(each["time"]), text_of(each["worker"]),
                    formatted("{} ({})", render_recovery(each), render_phases(each))});
  return recoveries.empty() ? "no recent recoveries\n" : table(rows);
}

std::string worker_heading(const Json& worker) {
  static const std::map<std::string, std::string> activities{{"rolling_out", ", rolling out a new version"},
                                                             {"migrating", ", moving"},
                                                             {"snapshotting", ", taking a snapshot"}};
  const auto activity = activities.find(text_of(worker.value("activity", Json())));
  return formatted("{}: {}{} on {}{}\n", text_of(worker["name"]), state_name(worker),
                   worker["state"] == "parked" ? "; a request wakes it" : "", text_of(worker["device"]),
                   activity == activities.end() ? "" : activity->second);
}

// The JSON gives the role "standby" to whatever is no replica, and the state "parked" to whatever is checkpointed.
std::string instance_field(const Json& instance) {
  const std::string pid = "pid " + text_of(instance["pid"]);
  const std::string state = text_of(instance["state"]);
  if (instance["role"] == "active")
    return field("replica", state == "ready" ? pid : pid + ", " + (state == "parked" ? "checkpointed" : state));
  if (state == "ready") return field("standby", pid);
  if (state == "parked") return field("parked spare", pid);
  if (state == "snapshotting") return field("snapshot", "being taken of " + pid);
  return field("spare", pid + ", " + state);
}

std::string memory_fields(const Json& worker) {
  std::string text;
  for (const Json& region : worker["regions"]) {
    text += field("region", formatted("{}, {}", text_of(region["name"]), format_bytes(region["bytes"])));
  }
  for (const Json& copy : worker.value("parked_regions", Json::array())) {
    text += field("host copy", formatted("{}, {} {}", text_of(copy["name"]), format_bytes(copy["bytes"]),
                                         copy["in"] == "disk" ? "on disk" : "in memory"));
  }
  if (worker.contains("kv")) {
    const Json& kv = worker["kv"];
    text += field("KV pages", formatted("{} in use, {} cached, of {}", text_of(kv["in_use"]), text_of(kv["cached"]),
                                        text_of(kv["pages"])));
  }
  return text;
}

// What a crash would meet now: the routes that would be tried, and why any other that the config asks for would not.
std::string route_summary(const Json& worker) {
  std::vector<std::string> available;
  std::string missing;
  for (const Json& route : worker["routes"]) {
    if (route["route"] == "snapshot" && route["available"] && !worker.value("changed", Json()).is_null()) {
      missing += field("", "no snapshot: it is of the version before that change");
    } else if (route["available"]) {
      available.push_back(route_name(route["route"]));
    } else if (route.value("configured", true)) {
      missing += field("", formatted("no {}: {}", route_name(route["route"]), text_of(route["reason"])));
    }
  }
  return field("routes", join(available, ", then ")) + missing;
}

// Why the last start was cold, unless the route's own line gives that reason already.
std::string why_cold_field(const Json& worker) {
  const Json& last = worker["last_recovery"];
  const Json skipped = last.value("skipped", Json());
  if (last["route"] != "cold" || !skipped.contains("snapshot")) return "";
  for (const Json& route : worker["routes"]) {
    if (route["reason"] == skipped["snapshot"]) return "";
  }
  return field("", "not from a snapshot: " + text_of(skipped["snapshot"]));
}

std::string recovery_fields(const Json& worker, Detail detail) {
  const Json& last = worker["last_recovery"];
  if (last.is_null()) return "";
  static const std::map<std::string, std::string> verbs{{"death", "recovered"}, {"wake", "woke"}, {"migrate", "moved"}};
  const auto verb = verbs.find(text_of(last["cause"]));
  std::string text = field(verb == verbs.end() ? "started" : verb->second,
                           formatted("{}, by {}", text_of(last["time"]), render_recovery(last)));
  text += why_cold_field(worker);
  if (detail == Detail::kBrief) return text;
  text += field("phases, ms", render_phases(last));
  if (last.contains("repaired_bytes"))
    text += field("repaired", format_bytes(last["repaired_bytes"]) + " of its slabs");
  return text;
}

}  // namespace

std::string render_worker(const Json& worker, Detail detail) {
  std::string text = worker_heading(worker) + program_field(worker);
  if (!worker["failure"].is_null()) text += field("failure", text_of(worker["failure"]));
  if (const Json changed = worker.value("changed", Json()); !changed.is_null()) {
    text += field("changed", text_of(changed) + "; `restart` or `reload` rolls that out");
  }
  if (worker.contains("switched_off"))
    text += field("switched off", join(worker["switched_off"], ", ") + ", so that it can be checkpointed");
  for (const Json& instance : worker["instances"]) text += instance_field(instance);
  text += field("requests", formatted("{} running, {} waiting", text_of(worker["requests"]["running"]),
                                      text_of(worker["requests"]["waiting"])));
  if (detail == Detail::kBrief)
    return worker["state"] == "ready" ? text + route_summary(worker) + recovery_fields(worker, detail) : text;
  text += memory_fields(worker);
  if (!worker["snapshot"].is_null()) text += field("snapshot", text_of(worker["snapshot"]));
  for (const Json& route : worker["routes"]) text += route_field(route);
  return text + recovery_fields(worker, detail);
}

std::string render_status(const Json& status, Detail detail) {
  std::string text = heading(status);
  for (const Json& worker : status["workers"]) text += "\n" + render_worker(worker, detail);
  return text;
}

std::string render_overview(const Json& overview) {
  return join({heading(overview), workers_table(overview["workers"]), regions_table(overview["workers"]),
               recoveries_table(overview["recoveries"])},
              "\n");
}

std::string render_plan(const Json& plan) {
  std::string text = formatted("{}: {} replica{} on {}\n", text_of(plan["name"]), text_of(plan["replicas"]),
                               plan["replicas"] == 1 ? "" : "s", text_of(plan["device"]));
  text += program_field(plan);
  if (!plan["problem"].is_null()) return text + field("problem", text_of(plan["problem"]));
  text += field("found at", plan["path"].is_null() ? "no folder or cache has it, so the first start must download it"
                                                   : text_of(plan["path"]));
  if (plan.contains("model")) {
    const auto size = [&plan](const char* key, const char* if_unknown) {
      return plan[key].is_null() ? if_unknown : format_bytes(plan[key]);
    };
    text += field("regions", formatted("weights, {}; KV cache, {}", size("weights_bytes", "of unknown size"),
                                       size("kv_cache_bytes", "sized by the memory that is free")));
  }
  for (const Json& route : plan["routes"]) text += route_field(route);
  if (!plan["costs_from"].is_null()) text += field("costs", "estimated from snapshot " + text_of(plan["costs_from"]));
  return text;
}

std::string render_diagnosis(const Json& diagnosis) {
  std::vector<Row> checks;
  for (const Json& check : diagnosis["checks"]) {
    checks.push_back({text_of(check["name"]), check["ok"] ? "ok" : "no", text_of(check["detail"])});
    if (!check["ok"]) checks.push_back({"", "fix", text_of(check["fix"])});
  }
  std::vector<Row> routes{{"ROUTE", "HERE"}};
  for (const Json& route : diagnosis["routes"]) {
    routes.push_back(
        {route_name(route["route"]), route["available"] ? "available" : "not available: " + text_of(route["fix"])});
  }
  return table(checks) + "\n" + table(routes);
}

}  // namespace stoker
