#include "worker/model/families/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "worker/model/families/parts.h"

namespace stoker::families {
namespace {

constexpr double kMaxFactor = 1e6;
constexpr double kTurn = 2 * std::numbers::pi;

// Blends a frequency, of which the share `kept` stays, with the same one `factor` times slower.
void slow_down(float& frequency, double factor, double kept) {
  frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
}

// Llama 3 slows the rotations that are long against its first context, keeps the short ones, and blends those between.
void scale_as_llama3(Rope& rope, const JsonNode& settings, int first_context) {
  const double factor = settings["factor"].number(1, kMaxFactor);
  const double low_turns = settings["low_freq_factor"].number(1e-6, 1e6);
  const double high_turns = settings["high_freq_factor"].number(low_turns, 1e6);
  for (float& frequency : rope.frequencies) {
    const double turns = first_context * double{frequency} / kTurn;
    if (turns >= high_turns) continue;
    slow_down(frequency, factor, turns <= low_turns ? 0 : (turns - low_turns) / (high_turns - low_turns));
  }
}

// Zero stands for the default here.
double number_or(double fallback, const JsonNode& node) {
  return node && node.number(0, 1e6) != 0 ? node.number(1e-6, 1e6) : fallback;
}

// YaRN does much the same, but blends by a frequency's index, and sharpens the attention.
void scale_as_yarn(Rope& rope, const JsonNode& settings, double theta, int first_context, double factor) {
  const auto half = static_cast<double>(rope.frequencies.size());
  const auto index_with = [&](double turns) {
    return half * std::log(first_context / (turns * kTurn)) / std::log(theta);
  };
  double first = index_with(number_or(32, settings["beta_fast"]));
  double last = index_with(number_or(1, settings["beta_slow"]));
  if (flag_unless_null(settings, "truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * half - 1);
  const double span = last == first ? 0.001 : last - first;
  for (int index = 0; float& frequency : rope.frequencies) {
    slow_down(frequency, factor, 1 - std::clamp((index++ - first) / span, 0.0, 1.0));
  }

  const auto sharpening = [&](double strength) { return 1 + 0.1 * strength * std::log(std::max(factor, 1.0)); };
  const double over = number_or(0, settings["mscale"]);
  const double under = number_or(0, settings["mscale_all_dim"]);
  const double computed = over != 0 && under != 0 ? sharpening(over) / sharpening(under) : sharpening(1);
  const JsonNode given = settings["attention_factor"];
  rope.scale = static_cast<float>(given ? given.number(0, 1e3) : computed);
}

}  // namespace

void add_rope(const JsonNode& config, const RopeKeys& keys, Architecture& model) {
  const JsonNode& settings = keys.settings;
  const JsonNode part = settings["partial_rotary_factor"].or_else(config["partial_rotary_factor"]);
  if (part && part.number(0, 1) != 1) part.refuse("RoPE over part of a head is not supported");
  if (const JsonNode interleaved = config["rope_interleaved"]; interleaved.flag()) {
    interleaved.refuse("interleaved RoPE is not supported");
  }

  // In float, as transformers computes them.
  const JsonNode given_theta = settings["rope_theta"].or_else(keys.theta);
  const auto theta = static_cast<float>(given_theta ? given_theta.number(2, 1e15) : keys.default_theta);
  Rope& rope = model.ropes.emplace_back();
  for (int i = 0; i < model.head_dim; i += 2) {
    rope.frequencies.push_back(1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(model.head_dim)));
  }

  const JsonNode type = settings["type"] ? settings["rope_type"].or_else(settings["type"]) : settings["rope_type"];
  const JsonNode factor = settings["factor"];
  const std::string name = type ? type.text() : (factor ? "" : "default");
  const auto first_context = [&] {
    return positive(keys.first_context.or_else(settings["original_max_position_embeddings"]), kMaxPositions,
                    model.max_positions);
  };
  if (name == "linear") {
    for (float& frequency : rope.frequencies) slow_down(frequency, factor.number(1, kMaxFactor), 0);
  } else if (name == "llama3") {
    scale_as_llama3(rope, settings, first_context());
  } else if (name == "yarn") {
    const double context = first_context();
    const double stretch = factor ? factor.number(1, kMaxFactor) : model.max_positions / context;
    scale_as_yarn(rope, settings, theta, first_context(), stretch);
    model.max_positions = static_cast<int>(std::clamp<double>(context * stretch, model.max_positions, kMaxPositions));
  } else if (name != "default") {
    type.refuse("only the RoPE types default, linear, llama3 and yarn are supported");
  }
}

void add_only_rope(const JsonNode& config, Architecture& model) {
  // Version 4 has rope_scaling with the other keys beside it. Version 5 gathers them all in rope_parameters.
  const JsonNode scaling = config["rope_scaling"];
  const JsonNode parameters = config["rope_parameters"];
  const JsonNode settings = scaling && !scaling.members().empty() ? scaling : parameters;
  if (parameters["rope_theta"] && !settings["rope_theta"] && !config["rope_theta"]) {
    scaling.refuse("it hides the rope_theta of rope_parameters; move its keys into rope_parameters");
  }
  if (const JsonNode by_layer = settings["full_attention"].or_else(settings["sliding_attention"])) {
    by_layer.refuse("this family has no RoPE settings by layer");
  }
  add_rope(config,
           {.settings = settings,
            .theta = config["rope_theta"],
            .first_context = config["original_max_position_embeddings"]},
           model);
}

}  // namespace stoker::families
