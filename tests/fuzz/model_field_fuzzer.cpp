// A request's body as JSON and as a form, and its target.

#include "base/error.h"
#include "supervisor/gateway/model_field.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  stoker::model_in_query(text);
  stoker::model_in_form(text, "multipart/form-data; boundary=B");
  try {
    stoker::model_in_json(text, 8);
  } catch (const stoker::Error&) {
    return 0;
  }
  return 0;
}
