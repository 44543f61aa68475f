#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "supervisor/snapshot/store.h"

// What the commands say about snapshots, as rows for people and as JSON.

namespace stoker::snapshot_cli {

using Row = std::vector<std::string>;

// Aligns the columns, and escapes control characters.
std::string table(const std::vector<Row>& rows);

// A snapshot, and why it cannot be restored here, if it cannot.
struct Assessed {
  Snapshot snapshot;
  std::vector<std::string> reasons;  // clauses to follow "it "

  std::string why_not() const { return reasons.empty() ? "" : reasons.front(); }
};

// Whether this host can run it, in lines for people.
std::string verdict(const Assessed& assessed);

// Whether its regions can be had again from files, and so need not travel with it.
bool reloads_its_regions(const Snapshot& snapshot);

Row list_heading();
Row list_row(const Assessed& assessed);
Json summary(const Assessed& assessed);

std::vector<Row> detail_rows(const Assessed& assessed, const std::vector<RestoreRecord>& history, bool all_inputs);
Json details(const Assessed& assessed, const std::vector<RestoreRecord>& history);

// A row for each difference: what, its value in the first, and in the second. An absent value is empty.
std::vector<Row> differences(const Snapshot& first, const Snapshot& second);

}  // namespace stoker::snapshot_cli
