#include "tools/bench/service/report.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/install.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"

namespace stoker::bench {
namespace {

void append(std::vector<Figure>& figures, const std::string& name, Unit unit, double sample) {
  auto figure = std::ranges::find(figures, name, &Figure::name);
  if (figure == figures.end()) figure = figures.insert(figure, {name, unit});
  figure->samples.push_back(sample);
}

double worst(const Figure& figure) {
  return figure.unit.more_is_better ? std::ranges::min(figure.samples) : largest(figure.samples);
}

std::string rounded(double value) {
  const double size = std::abs(value);
  return formatted("{:.{}f}", value, size >= 1000 ? 0 : size >= 100 ? 1 : size >= 1 ? 2 : 3);
}

std::string as_text(const Row& row) {
  std::string text = formatted("\n{}: {}\n", row.name, row.title);
  for (const Figure& figure : row.figures) {
    text += formatted("  {:<52} {:>10} {:>10} {:>5}  {}\n", figure.name, rounded(median(figure.samples)),
                      rounded(worst(figure)), figure.samples.size(), figure.unit.name);
  }
  std::vector<std::string> phases;
  phases.reserve(row.phases.size());
  for (const Figure& phase : row.phases) phases.push_back(phase.name + " " + rounded(median(phase.samples)));
  if (!phases.empty()) text += formatted("  phases, median ms: {}\n", join(phases, ", "));
  if (!row.failure.empty()) text += formatted("  FAILED: {}\n", one_line(row.failure));
  return text;
}

Json to_json(const std::vector<Figure>& figures) {
  Json json = Json::object();
  for (const Figure& figure : figures) {
    json[figure.name] = {{"unit", figure.unit.name},
                         {"median", median(figure.samples)},
                         {"worst", worst(figure)},
                         {"samples", figure.samples}};
  }
  return json;
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

double median(std::vector<double> values) {
  if (values.empty()) fail("nothing was measured");
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double largest(const std::vector<double>& values) {
  if (values.empty()) fail("nothing was measured");
  return std::ranges::max(values);
}

void Row::add(const std::string& figure, Unit unit, double sample) {
  append(figures, figure, unit, sample);
  log_info("{}: {}: {} {}", name, figure, rounded(sample), unit.name);
}

void Row::add_phases(const std::vector<std::pair<std::string, double>>& phases_ms) {
  for (const auto& [phase, ms] : phases_ms) append(phases, phase, kMilliseconds, ms);
}

void Row::mark_failed(const std::string& reason) {
  log_error("{}: {}", name, reason);
  if (failure.empty()) failure = reason;
}

std::string describe_setting(const std::string& subject, const std::string& device, const std::string& driver) {
  return formatted("{} on {}{}", one_line(subject), device, driver.empty() ? "" : ", driver " + driver);
}

std::string as_table(const Report& report) {
  std::string text = describe_setting(report.subject, report.device, report.driver);
  text += formatted("\n\n{:<54} {:>10} {:>10} {:>5}\n", "", "median", "worst", "runs");
  for (const Row& row : report.rows) text += as_text(row);
  return text;
}

std::string as_json(const Report& report) {
  Json json{{"version", version()},
            {"command", report.command},
            {"subject", report.subject},
            {"device", report.device},
            {"driver", text_or_null(report.driver)},
            {"rows", Json::object()}};
  for (const Row& row : report.rows) {
    json["rows"][row.name] = {{"title", row.title},
                              {"figures", to_json(row.figures)},
                              {"phases", to_json(row.phases)},
                              {"failure", text_or_null(row.failure)}};
  }
  return to_text(json, 2) + "\n";
}

}  // namespace stoker::bench
