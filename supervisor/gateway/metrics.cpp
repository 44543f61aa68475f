#include "supervisor/gateway/metrics.h"

#include <algorithm>
#include <vector>

#include "base/format.h"
#include "base/json.h"
#include "supervisor/service/state.h"

namespace stoker {
namespace {

// The braces' contents: name="value",...
using Labels = std::string;

Labels label(std::string_view name, const Json& value) {
  const std::string valid_utf8 = parse_json(to_text(value), "a label");
  std::string escaped;
  for (const char c : valid_utf8) {
    if (c == '\\' || c == '"' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return formatted("{}=\"{}\"", name, escaped);
}

Labels with(const Labels& labels, std::string_view name, const Json& value) {
  return labels + ',' + label(name, value);
}

double to_seconds(const Json& ms) { return ms.get<double>() / 1000; }

// Takes samples in any order, and keeps those of one metric together, as the format demands.
class Exposition {
 public:
  void gauge(std::string_view name, std::string_view help, const Labels& labels, double value) {
    text_of(name, "gauge", help) += sample(name, "", labels, value);
  }

  void counter(std::string_view name, std::string_view help, const Labels& labels, double value) {
    text_of(name, "counter", help) += sample(name, "", labels, value);
  }

  // From {"bounds_s", "counts", "sum_s"}, with one count more than bounds.
  void histogram(std::string_view name, std::string_view help, const Labels& labels, const Json& histogram) {
    std::string& text = text_of(name, "histogram", help);
    const Json& bounds = histogram.at("bounds_s");
    double count = 0;
    for (size_t i = 0; i <= bounds.size(); ++i) {
      count += histogram.at("counts").at(i).get<double>();
      text += sample(name, "_bucket", with(labels, "le", i < bounds.size() ? to_text(bounds[i]) : "+Inf"), count);
    }
    text += sample(name, "_sum", labels, histogram.at("sum_s"));
    text += sample(name, "_count", labels, count);
  }

  std::string text() const {
    std::string all;
    for (const Metric& metric : metrics_) all += metric.text;
    return all;
  }

 private:
  struct Metric {
    std::string name;
    std::string text;
  };

  static std::string sample(std::string_view name, std::string_view suffix, const Labels& labels, double value) {
    if (labels.empty()) return formatted("{}{} {}\n", name, suffix, value);
    return formatted("{}{}{{{}}} {}\n", name, suffix, labels, value);
  }

  std::string& text_of(std::string_view name, std::string_view type, std::string_view help) {
    const auto known = std::ranges::find(metrics_, name, &Metric::name);
    if (known != metrics_.end()) return known->text;
    metrics_.push_back({std::string(name), formatted("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type)});
    return metrics_.back().text;
  }

  std::vector<Metric> metrics_;
};

// Every series is there even at zero, so that an alert on it can fire.
void add_states(Exposition& out, const Labels& own, const Json& worker) {
  for (int i = 0; i < kWorkerStates; ++i) {
    const std::string state(to_string(static_cast<WorkerState>(i)));
    out.gauge("stoker_worker_state", "1 for the state that the worker is in.", with(own, "state", state),
              worker.at("state") == state ? 1 : 0);
  }
  for (const char* role : {"active", "standby"}) {
    for (const char* state : {"starting", "ready", "parked", "snapshotting", "stopping"}) {
      double count = 0;
      for (const Json& each : worker.at("instances"))
        count += each.at("role") == role && each.at("state") == state ? 1 : 0;
      out.gauge("stoker_instances", "Living instances.", with(with(own, "role", role), "state", state), count);
    }
  }
  for (const char* state : {"running", "waiting"}) {
    out.gauge("stoker_requests", "Requests in progress.", with(own, "state", state), worker.at("requests").at(state));
  }
}

void add_route(Exposition& out, const Labels& own, const Json& route) {
  const Labels labels = with(own, "route", route.at("route"));
  out.gauge("stoker_route_available", "1 if a recovery could take the route now.", labels,
            route.at("available") ? 1 : 0);
  out.counter("stoker_recoveries_total", "Dead replicas replaced.", labels, route.at("recoveries"));
  for (const auto& [phase, ms] : route.at("phase_ms").items()) {
    out.counter("stoker_recovery_phase_seconds_total", "Time that those recoveries spent in each phase.",
                with(labels, "phase", phase), to_seconds(ms));
  }
}

void add_worker(Exposition& out, const Json& worker) {
  const Labels own = label("worker", worker.at("name"));
  add_states(out, own, worker);
  out.gauge("stoker_replicas_wanted", "Instances that should be serving.", own, worker.at("replicas"));
  out.counter("stoker_deaths_total", "Instances that ended unasked.", own, worker.at("deaths"));
  out.gauge("stoker_snapshot_present", "1 if the worker has a snapshot that it can restore.", own,
            worker.at("snapshot").is_null() ? 0 : 1);
  out.counter("stoker_parks_total", "Times that it gave up its device's memory.", own, worker.at("parks"));
  out.counter("stoker_wakes_total", "Times that it came back from that.", own, worker.at("wakes"));
  out.counter("stoker_migrations_total", "Moves to another device.", own, worker.at("migrations"));
  for (const Json& region : worker.at("parked_regions")) {
    out.gauge("stoker_parked_bytes", "Size of a region's copy in the host's memory or on its disk.",
              with(with(own, "region", region.at("name")), "in", region.at("in")), region.at("bytes"));
  }
  for (const Json& route : worker.at("routes")) add_route(out, own, route);
  for (const Json& region : worker.at("regions")) {
    out.gauge("stoker_region_bytes", "Size of a region.",
              with(with(own, "region", region.at("name")), "device", region.at("device")), region.at("bytes"));
  }
}

// vLLM's names and meanings, so that its dashboards and autoscalers work. A command gets none of them, since it may be
// a vLLM that reports its own.
void add_engine(Exposition& out, const Json& worker) {
  const Labels own = with(label("worker", worker.at("name")), "model_name", worker.at("model"));
  const Json& requests = worker.at("requests");
  out.gauge("vllm:num_requests_running", "Requests in the engine.", own, requests.at("running"));
  out.gauge("vllm:num_requests_waiting", "Requests waiting for it.", own, requests.at("waiting"));
  out.counter("vllm:num_preemptions_total", "Sequences set back for lack of KV pages.", own,
              requests.at("preemptions"));

  const Json& tokens = worker.at("tokens");
  out.counter("vllm:prompt_tokens_total", "Prompt tokens.", own, tokens.at("prompt"));
  out.counter("vllm:generation_tokens_total", "Generated tokens.", own, tokens.at("generated"));
  out.counter("vllm:prefix_cache_queries_total", "Tokens looked for in the prefix cache.", own, tokens.at("prompt"));
  out.counter("vllm:prefix_cache_hits_total", "Tokens found there.", own, tokens.at("cached"));

  const Json& latency = worker.at("latency");
  out.histogram("vllm:time_to_first_token_seconds", "From a request's arrival to its first token.", own,
                latency.at("first_token"));
  out.histogram("vllm:inter_token_latency_seconds", "Between the tokens of a request.", own, latency.at("token_gap"));

  if (!worker.contains("kv")) return;
  const Json& kv = worker.at("kv");
  const double pages = kv.at("pages");
  out.gauge("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", own,
            kv.at("in_use").get<double>() / pages);
  out.gauge("stoker_kv_pages", "Pages in the KV cache.", own, pages);
  out.gauge("stoker_kv_cached_pages", "Idle KV pages that hold a prefix.", own, kv.at("cached"));
}

Json as_json(const Histogram& histogram) {
  return {{"bounds_s", Histogram::kBoundsSeconds}, {"counts", histogram.counts}, {"sum_s", histogram.sum_seconds}};
}

void add_traffic(Exposition& out, const Traffic& traffic, const HttpServer& server) {
  for (const auto& [worker, counts] : traffic.by_worker()) {
    const Labels own = label("worker", worker);
    for (const auto& [status, count] : counts.by_status) {
      out.counter("stoker_http_requests_total", "Requests that have ended.",
                  with(own, "status", std::to_string(status)), count);
    }
    out.histogram("stoker_http_first_byte_seconds", "From a request's head to its response's.", own,
                  as_json(counts.first_byte));
    out.histogram("stoker_http_request_seconds", "From a request's head to its end.", own, as_json(counts.whole));
  }
  out.gauge("stoker_http_connections", "Open connections of clients.", "", server.connection_count());
  out.gauge("stoker_http_buffered_bytes", "The part of max_buffered that bodies hold.", "",
            server.bodies().used_bytes());
  out.gauge("stoker_http_bodies_waiting", "Requests that wait for a part of it.", "", server.bodies().waiting());
}

}  // namespace

std::string render_metrics(const Json& status, const Traffic& traffic, const HttpServer& server,
                           const std::optional<StoreSize::Size>& store) {
  Exposition out;
  out.gauge("stoker_build_info", "Always 1.", label("version", status.at("version")), 1);
  for (const Json& worker : status.at("workers")) {
    add_worker(out, worker);
    if (worker.contains("model")) add_engine(out, worker);
  }
  add_traffic(out, traffic, server);
  if (store) {
    out.gauge("stoker_store_snapshots", "Snapshots in the store, usable or not.", "", store->snapshots);
    out.gauge("stoker_store_bytes", "Their size.", "", store->bytes);
  }
  return out.text();
}

}  // namespace stoker
