#include "tools/tune/search.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "kernels/cuda/gemm/skinny_gemm.h"
#include "tools/tune/breeder.h"

namespace stoker::tune {
namespace {

using cuda::LtAlgorithm;

constexpr size_t kParents = 6;
constexpr int kAttemptsForAChild = 2000;  // after as many duds in a row, a shape has nothing more to offer
constexpr double kFocus = 8;
constexpr size_t kFinalists = 3;
constexpr double kSlowestFinalist = 1.5;  // times the fastest
constexpr int kMiddleRows = 128;

bool has_tried(const Outcome& outcome, const Method& method) {
  return std::ranges::count(outcome.right, method, &Candidate::method) + std::ranges::count(outcome.wrong, method) > 0;
}

// How much of the budget a job deserves: its part in a step, and more if the objective cares for its size of step.
double importance(const Job& job, Objective objective) {
  const bool few_rows = job.shape.rows <= cuda::kMaxSkinnyRows;
  const bool in_focus = objective == (few_rows ? Objective::kLatency : Objective::kThroughput);
  return (in_focus ? kFocus : 1) * job.uses * job.shape.per_token * job.shape.columns * job.shape.inner;
}

// The fastest of each kernel. Near twins would spend the slow energy meter on noise.
std::vector<Candidate*> finalists(Outcome& outcome) {
  std::vector<Candidate*> chosen;
  std::set<std::pair<int, int>> kernels;
  for (Candidate& candidate : outcome.right) {
    if (chosen.size() == kFinalists || candidate.us > kSlowestFinalist * outcome.right.front().us) break;
    const auto* algorithm = std::get_if<LtAlgorithm>(&candidate.method);
    const auto ours = static_cast<int>(candidate.method.index());
    const auto kernel = algorithm != nullptr ? std::pair(algorithm->id, algorithm->tile) : std::pair(-1, ours);
    if (kernels.insert(kernel).second) chosen.push_back(&candidate);
  }
  return chosen;
}

class Search {
 public:
  Search(std::vector<Outcome>& outcomes, Measurer& measurer, const SearchSettings& settings)
      : outcomes_(outcomes),
        measurer_(measurer),
        settings_(settings),
        end_(measurer.now() + settings.budget),
        shown_(shown_rows(outcomes)),
        breeder_(settings.seed) {
    // Whatever the budget cuts short, the steps that are shown and the jobs that matter come first.
    std::ranges::stable_sort(outcomes_, std::greater(), [this](const Outcome& outcome) {
      return std::pair(is_shown(outcome), importance(outcome.job, settings_.objective));
    });
  }

  void run() {
    for (Outcome& outcome : outcomes_) try_first_guesses(outcome);
    if (!measurer_.has_energy_meter()) return evolve(end_);
    const bool for_energy = settings_.objective == Objective::kEnergy;
    evolve(end_ - settings_.budget / (for_energy ? 2 : 3));
    for (Outcome& outcome : outcomes_) {
      if (for_energy || is_shown(outcome)) take_energy(outcome);
    }
  }

 private:
  bool is_shown(const Outcome& outcome) const { return std::ranges::count(shown_, outcome.job.shape.rows) > 0; }
  bool has_time() { return measurer_.now() < end_; }

  // A job that the budget cuts short is left to the worker, which would do better than half of the guesses.
  void try_first_guesses(Outcome& outcome) {
    if (!has_time()) return;
    Outcome tried = outcome;
    for (const Method& method : measurer_.first_guesses(outcome.job.shape)) {
      if (!has_time()) return;
      if (!has_tried(tried, method)) record(tried, method, measurer_.time_us(outcome.job.shape, method));
    }
    if (!tried.right.empty()) tried.warm_up_us = tried.right.front().us;
    outcome = std::move(tried);
    if (outcome.job.saved && has_time() && is_new(outcome, *outcome.job.saved)) challenge(outcome, *outcome.job.saved);
  }

  // The next child is always for the job that has had the least time for its importance.
  void evolve(Instant until) {
    std::multimap<double, Outcome*> queue;
    for (Outcome& outcome : outcomes_) queue.emplace(0, &outcome);
    for (Instant start = measurer_.now(); !queue.empty() && start < until; start = measurer_.now()) {
      auto next = queue.extract(queue.begin());
      Outcome& outcome = *next.mapped();
      const std::optional<Method> child = breed(outcome);
      if (!child) continue;
      challenge(outcome, *child);
      next.key() += to_ms(measurer_.now() - start) / importance(outcome.job, settings_.objective);
      queue.insert(std::move(next));
    }
  }

  std::optional<Method> breed(const Outcome& outcome) {
    const auto [known, added] = families_.try_emplace(outcome.job.shape);
    if (added) known->second = measurer_.families(outcome.job.shape);
    if (known->second.empty()) return std::nullopt;
    const std::vector<LtAlgorithm> parents = parents_for(outcome);
    for (int attempt = 0; attempt < kAttemptsForAChild && has_time(); ++attempt) {
      const Method child = breeder_.child(parents, known->second);
      if (is_new(outcome, child)) return child;
    }
    return std::nullopt;
  }

  // Its own best, and then the winners of the same matrix with up to twice or half the rows.
  std::vector<LtAlgorithm> parents_for(const Outcome& outcome) const {
    std::vector<LtAlgorithm> parents;
    const auto take = [&parents](const Outcome& from, size_t count) {
      for (const Candidate& candidate : from.right) {
        const auto* algorithm = std::get_if<LtAlgorithm>(&candidate.method);
        if (algorithm == nullptr) continue;
        parents.push_back(*algorithm);
        if (--count == 0) return;
      }
    };
    take(outcome, kParents);
    for (const Outcome& other : outcomes_) {
      ProjectionShape shape = other.job.shape;
      const int rows = std::exchange(shape.rows, outcome.job.shape.rows);
      const bool near = rows != shape.rows && rows <= 2 * shape.rows && shape.rows <= 2 * rows;
      if (near && shape == outcome.job.shape) take(other, 1);
    }
    return parents;
  }

  bool is_new(const Outcome& outcome, const Method& method) {
    return !has_tried(outcome, method) && measurer_.supports(outcome.job.shape, method);
  }

  // Among hundreds of timings one is lucky, so a new best must be right and fast twice, and keeps its worse time.
  void challenge(Outcome& outcome, const Method& method) {
    std::optional<double> us = measurer_.time_us(outcome.job.shape, method);
    if (us && (outcome.right.empty() || *us < outcome.right.front().us)) {
      if (!has_time()) return;
      const std::optional<double> again = measurer_.time_us(outcome.job.shape, method);
      us = again ? std::max(us, again) : std::nullopt;
    }
    record(outcome, method, us);
  }

  static void record(Outcome& outcome, const Method& method, std::optional<double> us) {
    if (!us) return outcome.wrong.push_back(method);
    outcome.right.insert(std::ranges::upper_bound(outcome.right, *us, {}, &Candidate::us), {method, *us});
  }

  void take_energy(Outcome& outcome) {
    for (Candidate* finalist : finalists(outcome)) {
      if (has_time()) finalist->joules = measurer_.joules(outcome.job.shape, finalist->method, finalist->us);
    }
  }

  std::vector<Outcome>& outcomes_;
  Measurer& measurer_;
  SearchSettings settings_;
  Instant end_;
  std::vector<int> shown_;
  Breeder breeder_;
  std::map<ProjectionShape, std::vector<cuda::LtFamily>> families_;
};

}  // namespace

const Candidate* Outcome::best(Objective objective) const {
  if (right.empty()) return nullptr;
  const Candidate* best = &right.front();
  // Without the energy of the fastest, no other is known to need less.
  if (objective != Objective::kEnergy || !best->joules) return best;
  for (const Candidate& candidate : right) {
    if (candidate.joules && *candidate.joules < *best->joules) best = &candidate;
  }
  return best;
}

Findings search(std::span<const Job> jobs, Measurer& measurer, const SearchSettings& settings) {
  Findings findings;
  for (const Job& job : jobs) findings.outcomes.push_back({.job = job});
  try {
    Search(findings.outcomes, measurer, settings).run();
  } catch (const Error& error) {
    findings.failure = error.what();
  }
  return findings;
}

std::vector<int> shown_rows(std::span<const Outcome> outcomes) {
  std::set<int> all;
  for (const Outcome& outcome : outcomes) all.insert(outcome.job.shape.rows);
  std::vector<int> shown;
  std::ranges::copy_if(all, std::back_inserter(shown),
                       [&](int rows) { return rows == *all.begin() || rows == kMiddleRows || rows == *all.rbegin(); });
  return shown;
}

}  // namespace stoker::tune
