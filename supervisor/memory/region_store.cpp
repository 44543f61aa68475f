#include "supervisor/memory/region_store.h"

namespace stoker {

RegionHandle duplicate(const RegionHandle& region) {
  return {region.name, region.device, region.bytes, region.writable,
          region.fd ? duplicate(region.fd.get()) : UniqueFd()};
}

Task<RegionHandle> RegionStore::acquire(std::string name, Writer writer) {
  RegionHandle to_create;
  to_create.name = name;
  while (!regions_.contains(name)) {
    if (writer != nullptr && !promised_.contains(name) && writers_.try_emplace(name, writer).second)
      co_return to_create;
    if (failure_) throw Error(*failure_);
    co_await changed_.wait();
  }
  co_return duplicate(regions_.at(name));
}

void RegionStore::put(RegionHandle region) {
  promised_.erase(region.name);
  const std::string name = region.name;
  regions_[name] = std::move(region);
  changed_.notify_all();
}

UniqueFd RegionStore::drop_for_now(const std::string& name) {
  promised_.insert(name);
  auto dropped = regions_.extract(name);
  return dropped ? std::move(dropped.mapped().fd) : UniqueFd();
}

std::set<std::string> RegionStore::names() const {
  std::set<std::string> all = promised_;
  for (const auto& [name, region] : regions_) all.insert(name);
  return all;
}

void RegionStore::clear() {
  regions_.clear();
  promised_.clear();
  ++generation_;
  changed_.notify_all();
}

void RegionStore::commit(RegionHandle region, Writer writer) {
  const auto entry = writers_.find(region.name);
  if (entry == writers_.end() || entry->second != writer || !region.fd) {
    fail("it committed the region {}, which it was not asked to create", region.name);
  }
  regions_[entry->first] = std::move(region);
  writers_.erase(entry);
  changed_.notify_all();
}

void RegionStore::abandon(Writer writer) {
  std::erase_if(writers_, [writer](const auto& entry) { return entry.second == writer; });
  changed_.notify_all();
}

void RegionStore::fail_waiters(const Error& error) {
  failure_ = error;
  changed_.notify_all();
}

}  // namespace stoker
