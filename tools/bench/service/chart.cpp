// Routes differ a thousandfold, and a stacked bar on a log scale would misstate its parts. So each has two bars: its
// time on a log scale, and its phases as shares of that time.

#include "tools/bench/service/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "tools/bench/service/report.h"

namespace stoker::bench {
namespace {

// In pixels.
constexpr double kWidth = 880;
constexpr double kMargin = 24;
constexpr double kAxisWidth = 300;
constexpr double kPhasesLeft = 400;
constexpr double kPhasesWidth = kWidth - kMargin - kPhasesLeft;
constexpr double kLineHeight = 18;
constexpr double kBarHeight = 20;
constexpr double kRowHeight = 50;
constexpr double kLetterWidth = 6.6;  // of a wide sans-serif font at 12 px; the viewer chooses the font

constexpr double kLeastShare = 0.01;
constexpr double kShortestMs = 1e-3;
constexpr double kLongestMs = 1e9;

// Light enough for dark text. The panel is opaque, so the page's own colour does not matter.
constexpr std::array kColours{"#f2b84b", "#7cc0ee", "#6fd0a8", "#f08e6c", "#d7a3dc",
                              "#e9e271", "#a3a8f5", "#f5b5c4", "#a9d46a", "#c9ab8c"};
constexpr const char* kOtherColour = "#c4cad1";
constexpr const char* kOther = "other";
constexpr const char* kStyle = R"(<style>
text { font: 12px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.panel { fill: #ffffff; stroke: #d1d9e0 } .grid { fill: #d1d9e0 } .time { fill: #59636e }
.heading { font-size: 16px; font-weight: 600 } .name { font-weight: 600 } .note { fill: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .panel { fill: #151b23; stroke: #3d444d } .grid { fill: #3d444d } .time, .note { fill: #9198a1 }
}
.inside { fill: #1f2328; text-anchor: middle }
</style>
)";

struct Phase {
  std::string name;
  double ms = 0;
};

struct Bar {
  std::string name;
  std::string title;
  double ms = 0;
  std::vector<Phase> phases;
};

// XML has no way to write a control character, U+FFFE or U+FFFF. The text is UTF-8, as it comes from JSON.
std::string escaped(std::string_view text) {
  std::string markup;
  for (const char letter : one_line(text)) {
    const bool special = letter == '&' || letter == '<' || letter == '>';
    markup += special ? formatted("&#{};", int{letter}) : std::string(1, letter);
    if (markup.ends_with("\xef\xbf\xbe") || markup.ends_with("\xef\xbf\xbf")) markup.back() = '\xbd';
  }
  return markup;
}

// Takes a line off the text: at most `letters` bytes, cut at a space if there is one and never inside a character.
std::string take_line(std::string_view& text, size_t letters) {
  size_t end = text.size() <= letters ? text.size() : text.rfind(' ', letters);
  if (end == std::string_view::npos || (end == 0 && !text.empty())) end = letters;
  while (end < text.size() && (text[end] & 0xc0) == 0x80) --end;
  const std::string line(text.substr(0, end));
  text = trim(text.substr(end));
  return line;
}

std::string clipped(std::string_view text, double width) {
  const std::string line = take_line(text, static_cast<size_t>(width / kLetterWidth));
  return text.empty() ? line : line + " …";
}

std::string as_time(double ms) {
  const bool seconds = ms >= 999.5;
  const double value = seconds ? ms / 1000 : ms;
  return formatted("{:.{}g} {}", value, value < 999.5 ? 3 : 7, seconds ? "s" : "ms");
}

std::string label_of(const std::string& phase) {
  static const std::map<std::string, std::string> labels{
      {"criu", "CRIU"}, {"driver_restore", "driver"}, {"rest", "request"}, {"warm_up", "warm-up"}};
  return labels.contains(phase) ? labels.at(phase) : phase;
}

Bar read_bar(const std::string& name, const JsonNode& row) {
  Bar bar{name, row["title"].text(), row["figures"][kFirstToken]["median"].number(kShortestMs, kLongestMs)};
  for (const auto& [phase, figure] : row["phases"].members()) {
    const double ms = figure["median"].number(-kLongestMs, kLongestMs);
    if (ms >= kLeastShare * bar.ms) bar.phases.push_back({label_of(phase), ms});
  }
  return bar;
}

// The phases that get a colour: those with the largest share of any route.
std::vector<std::string> main_phases(const std::vector<Bar>& bars) {
  std::map<std::string, double> shares;
  for (const Bar& bar : bars) {
    for (const Phase& phase : bar.phases) shares[phase.name] = std::max(shares[phase.name], phase.ms / bar.ms);
  }
  std::vector<std::string> names;
  names.reserve(shares.size());
  for (const auto& [name, share] : shares) names.push_back(name);
  std::ranges::stable_sort(names, {}, [&](const std::string& name) { return -shares.at(name); });
  names.resize(std::min(names.size(), kColours.size()));
  return names;
}

// Draws from the top down.
class Picture {
 public:
  explicit Picture(const std::vector<Bar>& bars)
      : phases_(main_phases(bars)),
        first_decade_(static_cast<int>(std::floor(std::log10(bars.front().ms / 2)))),
        last_decade_(static_cast<int>(std::ceil(std::log10(bars.back().ms)))) {}

  void add_heading(std::string_view words) {
    add_text(kMargin, y_, "heading", escaped(words));
    y_ += kLineHeight + 2;
  }

  void add_note(std::string_view words) {
    constexpr int kMostLines = 3;
    constexpr double kRoom = kWidth - 2 * kMargin;
    for (int line = 1; line <= kMostLines && !words.empty(); ++line, y_ += kLineHeight) {
      const bool last = line == kMostLines;
      add_text(kMargin, y_, "note", escaped(last ? clipped(words, kRoom) : take_line(words, kRoom / kLetterWidth)));
    }
  }

  void add_bars(const std::vector<Bar>& bars) {
    y_ += kLineHeight / 2;
    add_text(kMargin, y_, "name", "Median time, on a log scale");
    add_text(kPhasesLeft, y_, "name", "Its phases, as shares of that time");
    y_ += kLineHeight + 6;
    for (const Bar& bar : bars) {
      add_text(kMargin, y_, "",
               formatted(R"(<tspan class="name">{}</tspan><tspan class="note" dx="8">{}</tspan>)",
                         escaped(clipped(bar.name, kAxisWidth)), escaped(clipped(bar.title, kWidth - kPhasesLeft))));
      add_time(bar.ms, y_ + 7);
      add_phases(bar, y_ + 7);
      y_ += kRowHeight;
    }
    add_axis_labels(y_ - 4);
    add_legend(y_ - 4);
  }

  std::string finish(std::string_view title) const {
    return formatted(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" role="img">)"
        "\n<title>{2}</title>\n{3}"
        R"(<rect class="panel" x="0.5" y="0.5" width="{4}" height="{5}" rx="6"/>)"
        "\n{6}</svg>\n",
        static_cast<int>(kWidth), static_cast<int>(y_), escaped(title), kStyle, kWidth - 1, y_ - 1, markup_);
  }

 private:
  void add_text(double x, double y, std::string_view kind, const std::string& markup) {
    markup_ += formatted("<text class=\"{}\" x=\"{:.1f}\" y=\"{:.1f}\">{}</text>\n", kind, x, y, markup);
  }

  void add_box(double x, double y, double width, double height, const std::string& attributes) {
    markup_ += formatted("<rect {} x=\"{:.1f}\" y=\"{:.1f}\" width=\"{:.1f}\" height=\"{:.1f}\"/>\n", attributes, x, y,
                         width, height);
  }

  double x_of(double decade) const {
    return kMargin + kAxisWidth * (decade - first_decade_) / (last_decade_ - first_decade_);
  }

  std::string fill_of(const std::string& phase) const {
    const size_t index = std::ranges::find(phases_, phase) - phases_.begin();
    return formatted(R"(fill="{}")", index < phases_.size() ? kColours.at(index) : kOtherColour);
  }

  void add_time(double ms, double top) {
    const double end = x_of(std::log10(ms));
    const std::string label = as_time(ms);
    for (int decade = first_decade_; decade <= last_decade_; ++decade) {
      const bool under_label = x_of(decade) > end && x_of(decade) < end + 8 + kLetterWidth * label.size();
      if (!under_label) add_box(x_of(decade), top, 1, kBarHeight, R"(class="grid")");
    }
    add_box(kMargin, top + 4, end - kMargin, kBarHeight - 8, R"(class="time")");
    add_text(end + 6, top + 14, "name", label);
  }

  void add_phases(Bar bar, double top) {
    std::erase_if(bar.phases, [this](const Phase& phase) { return std::ranges::count(phases_, phase.name) == 0; });
    double sum_ms = 0;
    for (const Phase& phase : bar.phases) sum_ms += phase.ms;
    if (sum_ms < bar.ms) bar.phases.push_back({kOther, bar.ms - sum_ms});
    double x = kPhasesLeft;
    for (const Phase& phase : bar.phases) {
      const double width = kPhasesWidth * phase.ms / std::max(sum_ms, bar.ms);  // medians need not add up
      add_box(x, top, width, kBarHeight, R"(class="phase" )" + fill_of(phase.name));
      for (const std::string& label : {phase.name + " " + as_time(phase.ms), phase.name}) {
        if (kLetterWidth * label.size() + 4 > width) continue;
        add_text(x + width / 2, top + 14, "inside", escaped(label));
        break;
      }
      x += width;
    }
  }

  void add_axis_labels(double y) {
    constexpr int kMostLabels = 6;
    const int step = 1 + (last_decade_ - first_decade_) / kMostLabels;
    for (int decade = first_decade_; decade <= last_decade_; decade += step) {
      add_text(x_of(decade), y, "note", as_time(std::pow(10, decade)));
    }
  }

  void add_legend(double y) {
    constexpr double kSwatch = 10;
    std::vector<std::string> names = phases_;
    names.emplace_back(kOther);
    double x = kPhasesLeft;
    for (const std::string& name : names) {
      const std::string label = clipped(name, kPhasesWidth / 2);
      const double width = 2.5 * kSwatch + kLetterWidth * label.size();
      if (x + width > kWidth - kMargin) {
        x = kPhasesLeft;
        y += kLineHeight;
      }
      add_box(x, y - kSwatch + 1, kSwatch, kSwatch, fill_of(name));
      add_text(x + kSwatch + 4, y, "", escaped(label));
      x += width;
    }
    y_ = y + kLineHeight + 10;
  }

  std::vector<std::string> phases_;
  int first_decade_;  // of the axis, in powers of ten of a millisecond
  int last_decade_;
  double y_ = kMargin + 10;  // the baseline of the next line of text
  std::string markup_;
};

}  // namespace

std::string draw_routes(const JsonNode& report) {
  std::vector<Bar> bars;
  std::vector<std::string> failed;
  for (const auto& [name, row] : report["rows"].members()) {
    if (row["failure"]) {
      failed.push_back(name);
    } else if (row["figures"][kFirstToken]) {
      bars.push_back(read_bar(name, row));
    }
  }
  if (bars.empty()) fail_input("there is nothing to draw: no row of `stoker bench recovery` has timed a first token");
  std::ranges::stable_sort(bars, {}, &Bar::ms);

  constexpr std::string_view kTitle = "Time to the first correct token, by route";
  Picture picture(bars);
  picture.add_heading(kTitle);
  picture.add_note(describe_setting(report["subject"].text(), report["device"].text(),
                                    report["driver"] ? report["driver"].text() : ""));
  picture.add_bars(bars);
  if (!failed.empty()) picture.add_note("Failed, and left out: " + join(failed, ", "));
  if (report["command"]) picture.add_note(report["command"].text());
  return picture.finish(kTitle);
}

}  // namespace stoker::bench
