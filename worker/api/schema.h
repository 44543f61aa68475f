#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "worker/api/field.h"

namespace stoker {

// A request's JSON schema in a form whose every keyword XGrammar enforces. A keyword that XGrammar would pass over in
// silence throws a RequestError if `strict`, and is dropped if not. An empty field stands for any object.
Json enforceable_schema(const Field& schema, bool strict);

// Which strings and nulls a schema allows.
struct TextValues {
  bool any_text = false;      // any string at all
  bool limited_text = false;  // strings of some length, pattern or format
  bool null = false;
  std::vector<std::string> words;  // strings that it lists

  bool has_text() const { return any_text || limited_text || !words.empty(); }
};

// `root` is the schema in which references are looked up.
TextValues text_values_of(const Json& schema, const Json& root);

}  // namespace stoker
