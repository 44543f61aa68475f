#include "kernels/cuda/gemm/tuning.h"

#include <array>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/toml_library.h"

namespace stoker::cuda {
namespace {

constexpr int kFormat = 1;
constexpr std::string_view kSkinnyStages = "skinny_stages";
constexpr std::string_view kMediumColumns = "medium_columns";
constexpr std::string_view kSplits = "splits";
constexpr std::string_view kLargeColumns = "large_columns";
constexpr std::string_view kGroupedRows = "grouped_rows";
constexpr std::string_view kGroupedColumns = "columns";
constexpr std::array<std::string_view, 5> kFinishNames{"store", "float", "add", "swiglu", "rope"};

constexpr std::array<std::pair<std::string_view, std::string TuningKey::*>, 4> kKeyFields{{
    {"gpu", &TuningKey::gpu},
    {"driver", &TuningKey::driver},
    {"cuda", &TuningKey::cuda},
    {"kernels", &TuningKey::kernels},
}};

constexpr std::array<std::pair<std::string_view, int LtAlgorithm::*>, 9> kAlgorithmFields{{
    {"cublaslt", &LtAlgorithm::id},
    {"tile", &LtAlgorithm::tile},
    {"stages", &LtAlgorithm::stages},
    {"cluster", &LtAlgorithm::cluster},
    {"inner_shape", &LtAlgorithm::inner_shape},
    {"split_k", &LtAlgorithm::split_k},
    {"reduction", &LtAlgorithm::reduction},
    {"swizzle", &LtAlgorithm::swizzle},
    {"custom", &LtAlgorithm::custom},
}};

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    const bool plain = letter != '"' && letter != '\\' && (letter < 0 || (letter >= ' ' && letter <= '~'));
    result += plain ? std::string(1, letter) : formatted("\\u{:04x}", int{letter});
  }
  return result + '"';
}

[[noreturn]] void reject(const toml::node& node, std::string_view problem) {
  fail_input("line {}: {}", node.source().begin.line, problem);
}

const toml::table& table_at(const toml::node& node) {
  if (!node.is_table()) reject(node, "expected a table");
  return *node.as_table();
}

int number_at(const toml::node& node) {
  const std::optional<int> value = node.value<int>();
  if (!value) reject(node, "expected a whole number");
  return *value;
}

// 0 if it is not a positive number.
int parse_count(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::max(value, 0) : 0;
}

// Nothing unless shape_name() gives that very name.
std::optional<ProjectionShape> shape_named(std::string_view name) {
  const std::vector<std::string_view> words = split(name, ' ');
  if (words.size() < 2) return std::nullopt;
  const std::vector<std::string_view> sizes = split(words[0], 'x');
  const auto* finish = std::ranges::find(kFinishNames, words[1]);
  if (sizes.size() != 2 || finish == kFinishNames.end()) return std::nullopt;
  ProjectionShape shape{.columns = parse_count(sizes[0]),
                        .inner = parse_count(sizes[1]),
                        .finish = static_cast<Finish>(finish - kFinishNames.begin()),
                        .fp8 = words.size() > 2 && words[2] == "fp8",
                        .sms = words.back() == "SMs" ? parse_count(words[words.size() - 2]) : 0};
  if (const auto of = std::ranges::find(words, "of"); of != words.end() && of + 1 != words.end()) {
    shape.per_token = parse_count(*(of - 1));
    shape.experts = parse_count(*(of + 1));
  }
  return shape.columns > 0 && shape.inner > 0 && shape_name(shape) == name ? std::optional(shape) : std::nullopt;
}

Method parse_method(const toml::table& settings) {
  if (const toml::node* stages = settings.get(kSkinnyStages)) return SkinnyVariant{number_at(*stages)};
  const int splits = settings.contains(kSplits) ? number_at(*settings.get(kSplits)) : 1;
  if (const toml::node* columns = settings.get(kMediumColumns)) return MediumVariant{number_at(*columns), splits};
  if (const toml::node* columns = settings.get(kLargeColumns)) return LargeVariant{number_at(*columns), splits};
  if (const toml::node* rows = settings.get(kGroupedRows)) {
    const toml::node* columns = settings.get(kGroupedColumns);
    if (columns == nullptr) reject(settings, "expected columns");
    return GroupedVariant{number_at(*rows), number_at(*columns)};
  }
  if (!settings.contains(kAlgorithmFields.front().first))
    reject(settings, "expected skinny_stages, medium_columns, large_columns, grouped_rows or cublaslt");
  LtAlgorithm algorithm;
  for (const auto& [name, field] : kAlgorithmFields) {
    if (const toml::node* value = settings.get(name)) algorithm.*field = number_at(*value);
  }
  return algorithm;
}

toml::table parse_toml(std::string_view text) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    fail_input("line {}: {}", error.source().begin.line, error.description());
  }
}

}  // namespace

std::string shape_name(const ProjectionShape& shape) {
  return formatted("{}x{} {}{}{}{}", shape.columns, shape.inner, kFinishNames.at(static_cast<size_t>(shape.finish)),
                   shape.fp8 ? " fp8" : "",
                   shape.experts == 0 ? "" : formatted(" by {} of {} experts", shape.per_token, shape.experts),
                   shape.sms == 0 ? "" : formatted(" on {} SMs", shape.sms));
}

std::string format_method(const Method& method) {
  if (const auto* variant = std::get_if<SkinnyVariant>(&method)) {
    return formatted("{} = {}", kSkinnyStages, variant->stages);
  }
  if (const auto* variant = std::get_if<MediumVariant>(&method)) {
    return formatted("{} = {}, {} = {}", kMediumColumns, variant->columns, kSplits, variant->splits);
  }
  if (const auto* variant = std::get_if<LargeVariant>(&method)) {
    return formatted("{} = {}, {} = {}", kLargeColumns, variant->columns, kSplits, variant->splits);
  }
  if (const auto* variant = std::get_if<GroupedVariant>(&method)) {
    return formatted("{} = {}, {} = {}", kGroupedRows, variant->rows, kGroupedColumns, variant->columns);
  }
  std::vector<std::string> settings;
  for (const auto& [name, field] : kAlgorithmFields) {
    const int value = std::get<LtAlgorithm>(method).*field;
    if (field == &LtAlgorithm::id || value != LtAlgorithm{}.*field)
      settings.push_back(formatted("{} = {}", name, value));
  }
  return join(settings, ", ");
}

std::string format_tuning(const Tuning& tuning) {
  std::string text = formatted("# The {} way to compute each projection, by its number of rows.\n",
                               tuning.objective.empty() ? "fastest" : "best");
  text += formatted("format = {}\n", kFormat);
  for (const auto& [name, field] : kKeyFields) text += formatted("{} = {}\n", name, quote(tuning.key.*field));
  if (!tuning.objective.empty()) text += formatted("objective = {}\n", quote(tuning.objective));
  std::string section;
  for (const auto& [shape, method] : tuning.methods) {
    if (std::exchange(section, shape_name(shape)) != shape_name(shape)) {
      text += formatted("\n[projections.{}]\n", quote(section));
    }
    text += formatted("{} = {{ {} }}\n", shape.rows, format_method(method));
  }
  return text;
}

bool is_tuning_file(std::string_view text) {
  try {
    const toml::table file = parse_toml(text);
    return file.contains("format") && file.contains("kernels");
  } catch (const Error&) {
    return false;
  }
}

Tuning parse_tuning(std::string_view text, const TuningKey& key) {
  const toml::table file = parse_toml(text);
  if (file["format"].value<int>() != kFormat) fail_input("its format is not {}", kFormat);
  for (const auto& [name, field] : kKeyFields) {
    const std::string found = file[name].value_or(std::string());
    if (found != key.*field) fail_input("it is for {} {}, and this is {}", name, quote(found), quote(key.*field));
  }

  Tuning tuning{.key = key, .objective = file["objective"].value_or(std::string())};
  const toml::node* projections = file.get("projections");
  if (projections == nullptr) return tuning;
  for (const auto& [name, by_rows] : table_at(*projections)) {
    const std::optional<ProjectionShape> named = shape_named(name.str());
    if (!named) reject(by_rows, formatted("{} is not a shape", quote(name.str())));
    ProjectionShape shape = *named;
    for (const auto& [rows, settings] : table_at(by_rows)) {
      shape.rows = parse_count(rows.str());
      if (shape.rows == 0) reject(settings, formatted("{} is not a number of rows", quote(rows.str())));
      tuning.methods[shape] = parse_method(table_at(settings));
    }
  }
  return tuning;
}

Tuning usable_tuning(std::string_view text, const TuningKey& key) {
  try {
    if (!text.empty()) return parse_tuning(text, key);
  } catch (const Error& error) {
    log_warning("ignoring the saved tuning: {}", error.what());
  }
  return {.key = key};
}

}  // namespace stoker::cuda
