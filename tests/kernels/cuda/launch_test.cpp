#include <gtest/gtest.h>

#include "kernels/cuda/support/launch_config.h"
#include "tests/kernels/cuda/ampere_kernel.h"
#include "tests/kernels/gpu_support.h"

namespace stoker::cuda {
namespace {

using LaunchTest = testing::GpuTest;

TEST_F(LaunchTest, CodeThatCannotWaitGetsAPlainLaunchOnAnyGpu) {
  EXPECT_EQ(load_kernel(testing::ampere_kernel()).ptxVersion, 80);
  EXPECT_EQ(LaunchConfig(testing::ampere_kernel(), {}, nullptr).get()->numAttrs, 0U);
}

}  // namespace
}  // namespace stoker::cuda
