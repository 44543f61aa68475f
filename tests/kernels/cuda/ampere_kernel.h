#pragma once

namespace stoker::testing {

// A kernel that exists only as PTX for Ampere, as the portable kernels do on a GPU that is newer than the build.
const void* ampere_kernel();

}  // namespace stoker::testing
