#pragma once

#include "worker/model/model.h"
#include "worker/model/weight_layout.h"

namespace stoker {

// Whether the weight files hold an output matrix as well as the embedding.
bool has_both_tables(const Model& model);

// Opens the weight files and checks that they hold the architecture's tensors, or throws a bad-input Error. The
// result produces the WeightLayout(model.architecture).total_bytes of the weights region, from even offsets, and
// keeps the files open for as long as it lives.
FillFunction open_weights(const Model& model);

}  // namespace stoker
