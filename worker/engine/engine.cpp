#include "worker/engine/engine.h"

#include <utility>

namespace stoker {

Engine::OpenRequest::OpenRequest(const ServedModel& model, const Open& open) : response(model.tokenizer, open) {
  if (const std::string& source = response.plan().grammar; !source.empty()) grammar = model.grammars.compile(source);
}

Engine::Engine(const ServedModel& model, Backend& backend, const BackendLimits& limits, int steps_in_flight,
               Backend* prefill_lane)
    : model_(model), scheduler_(backend, limits, steps_in_flight, prefill_lane) {}

void Engine::handle(const Open& open) {
  handle(Close{open.request});  // the journal overrules whatever is known here
  requests_.try_emplace(open.request, model_, open);
}

void Engine::handle(const Run& run) {
  const auto request = requests_.find(run.sequence.request);
  const auto index = static_cast<size_t>(run.sequence.choice);
  if (request == requests_.end() || request->second.response.choices().at(index).finished()) {
    never_run_.push_back(run.sequence);
    return;
  }
  ResponseWriter& response = request->second.response;
  const Choice& choice = response.choices()[index];
  response.set_cached_tokens(index, run.cached_tokens);
  const Plan& plan = response.plan();
  scheduler_.run(run, {choice.tokens(), choice.prompt().size(), plan.choices[index], plan.sampling,
                       request->second.grammar, plan.scores_prompts() && choice.answer_tokens() == 0});
}

void Engine::handle(const Close& close) {
  const auto request = requests_.find(close.request);
  if (request == requests_.end()) return;
  for (const Choice& choice : request->second.response.choices()) {
    scheduler_.cancel({close.request, static_cast<int32_t>(choice.index())});
  }
  requests_.erase(request);
}

std::optional<Progress> Engine::advance() {
  // Pages that are free already do not wait for a step: other requests may need them.
  Progress progress{.released = scheduler_.take_released()};
  progress.released.insert(progress.released.end(), never_run_.begin(), never_run_.end());
  never_run_.clear();
  if (!progress.released.empty()) return progress;

  if (!scheduler_.submit()) return std::nullopt;
  for (const StepResult& result : scheduler_.collect()) report(result, progress);
  progress.released = scheduler_.take_released();
  return progress;
}

void Engine::report(const StepResult& result, Progress& progress) {
  const SequenceId id = result.sequence;
  Advance& advance = progress.advances.emplace_back(Advance{.sequence = id, .computed = result.computed});
  if (!result.sample) return;

  ResponseWriter& response = requests_.at(id.request).response;
  const auto index = static_cast<size_t>(id.choice);
  ResponseWriter::Written written = response.add(index, *result.sample, scheduler_.take_prompt_scores(id));
  advance.token = result.sample->chosen.token;
  advance.record = std::move(written.record);
  advance.finished = response.choices()[index].finished();

  const bool last = advance.finished && response.finished();
  if (!written.bytes.empty()) progress.outputs.push_back({id.request, std::move(written.bytes), last});
  if (advance.finished) scheduler_.cancel(id);
  if (last) requests_.erase(id.request);
}

}  // namespace stoker
