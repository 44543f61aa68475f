#include "kernels/cuda/support/sm_share.h"

#include <gtest/gtest.h>

#include <set>

#include "base/error.h"
#include "tests/kernels/cuda/sm_ids.h"
#include "tests/kernels/gpu_support.h"

namespace stoker::cuda {
namespace {

std::set<int> sms_used(const SmShare* share, bool in_graph) {
  const auto seen = to_device(std::vector<int>(testing::kMaxSmIds));
  const SmShare::Scope scope(share);
  const Stream stream;
  const auto enqueue = [&] { testing::mark_sms(seen.data(), stream); };
  const Graph graph(stream, enqueue);
  in_graph ? graph.launch(stream) : enqueue();
  stream.wait();
  std::set<int> ids;
  for (int id = 0; const int marked : to_host(seen)) {
    if (marked != 0) ids.insert(id);
    ++id;
  }
  return ids;
}

using SmShareTest = testing::GpuTest;

TEST_F(SmShareTest, KernelsAndGraphsStayOnTheirOwnSms) {
  const int all = current_gpu().sm_count;
  const auto shares = SmShare::split(15);
  EXPECT_GE(shares[0]->gpu().sm_count, 15);
  EXPECT_EQ(shares[0]->gpu().sm_count + shares[1]->gpu().sm_count, all);
  for (const bool in_graph : {false, true}) {
    SCOPED_TRACE(in_graph ? "in a graph" : "launched directly");
    std::set<int> both;
    for (const auto& share : shares) {
      std::set<int> ids = sms_used(share.get(), in_graph);
      EXPECT_EQ(ids.size(), share->gpu().sm_count);
      both.merge(ids);
    }
    EXPECT_EQ(both.size(), all);
  }
  EXPECT_EQ(current_gpu().sm_count, all);
  EXPECT_EQ(sms_used(nullptr, false).size(), all);
}

TEST_F(SmShareTest, RefusesToLeaveNone) {
  for (const int sms : {current_gpu().sm_count - 1, current_gpu().sm_count, 1024}) {
    try {
      SmShare::split(sms);
      ADD_FAILURE() << sms << " SMs were set apart";
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), Error::Kind::kBadInput) << error.what();
    }
  }
}

}  // namespace
}  // namespace stoker::cuda
