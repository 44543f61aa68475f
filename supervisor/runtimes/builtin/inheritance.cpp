// What a worker of the built-in engine leaves to the next supervisor. A request goes as its journal, and finds its KV
// pages again in the prefix cache.

#include "base/json.h"
#include "supervisor/runtimes/builtin/engine_instance.h"

namespace stoker {

Json EngineRuntime::bequeath() const {
  Json saved{{"folder", model_.folder},
             {"files", model_.files},
             {"weights_bytes", model_.weights_bytes},
             {"page_bytes", model_.page_bytes},
             {"page_tokens", model_.page_tokens},
             {"max_context", model_.max_context},
             {"tuning", home_->setup.tuning},
             {"tuning_file", {tuning_file_.text, WallClock::to_time_t(tuning_file_.written)}},
             {"next_request", dispatcher_.next_id()}};
  const PageLedger& ledger = *ledger_of(*home_);
  saved["pages"] = kReservedPages + ledger.capacity();
  saved["published"] = Json::array();
  for (const std::string& key : ledger.keys()) {
    const PageLedger::Published published = ledger.find(key).value();
    saved["published"].push_back({key, published.page, published.serial});
  }
  return saved;
}

void EngineRuntime::inherit(const Json& saved) {
  model_ = {saved.at("folder"),        saved.at("files").get<std::vector<fs::path>>(),
            saved.at("weights_bytes"), saved.at("page_bytes"),
            saved.at("page_tokens"),   saved.at("max_context")};
  home_->setup = make_setup(context_.place());
  home_->setup.tuning = saved.at("tuning");
  tuning_file_ = {saved.at("tuning_file").at(0), WallClock::from_time_t(saved["tuning_file"].at(1))};
  dispatcher_.skip_to(saved.at("next_request"));
  std::vector<std::pair<std::string, PageLedger::Published>> publications;
  for (const Json& each : saved.at("published"))
    publications.emplace_back(each.at(0), PageLedger::Published{each.at(1), each.at(2)});
  home_->ledger = std::make_shared<PageLedger>(kReservedPages, saved.at("pages"), model_.page_tokens);
  home_->ledger->inherit(std::move(publications));
}

std::shared_ptr<Instance> EngineRuntime::inherit_instance(const Json& saved, const TakeFd& take) {
  const auto instance = std::make_shared<EngineInstance>(saved.at("role"), *this, home_);
  instance->inherit(saved, take);
  return instance;
}

Json EngineInstance::bequeath(const KeepFd& keep) const {
  Json saved = Instance::bequeath(keep);
  saved["engine_link"] = keep(link_->fd());
  return saved;
}

void EngineInstance::inherit(const Json& saved, const TakeFd& take) {
  Instance::inherit(saved, take);
  connect(take(saved.at("engine_link")));
}

Json EngineRuntime::bequeath_request(const Request& request) {
  const Parse& source = request.source;
  Json saved{{"id", request.id},
             {"source",
              {{"path", source.path},
               {"body", source.body},
               {"model", source.model},
               {"nonce", source.nonce},
               {"created", source.created}}},
             {"plan", request.plan},
             {"cache_salt", request.cache_salt},
             {"streamed", request.streamed},
             {"sequences", Json::array()}};
  for (const Sequence& sequence : request.sequences) {
    const ChoiceJournal& journal = sequence.journal;
    saved["sequences"].push_back({{"tokens", journal.tokens},
                                  {"prompt_tokens", journal.prompt_tokens},
                                  {"cached_tokens", journal.cached_tokens},
                                  {"records", journal.records},
                                  {"most_tokens", sequence.most_tokens},
                                  {"has_run", sequence.has_run},
                                  {"finished", sequence.finished}});
  }
  return saved;
}

Request EngineRuntime::inherit_request(const Json& saved) {
  const Json& source = saved.at("source");
  Request request{.id = saved.at("id"),
                  .source = {saved.at("id"), source.at("path"), source.at("body"), source.at("model"),
                             source.at("nonce"), source.at("created")},
                  .plan = saved.at("plan"),
                  .cache_salt = saved.at("cache_salt"),
                  .streamed = saved.at("streamed")};
  for (const Json& each : saved.at("sequences")) {
    const bool finished = each.at("finished");
    request.sequences.push_back(
        {.state = finished ? Sequence::State::kDone : Sequence::State::kWaiting,
         .journal = {each.at("tokens"), each.at("prompt_tokens"), each.at("cached_tokens"), each.at("records")},
         .most_tokens = each.at("most_tokens"),
         .has_run = each.at("has_run"),
         .finished = finished});
  }
  return request;
}

}  // namespace stoker
