#include "kernels/cuda/attention/tensor_map.h"

#include "kernels/cuda/support/tensor_map.h"

namespace stoker::attention {

CUtensorMap map_queries(const Params& params, int tile_tokens) {
  const int head_dim = params.cache.layout.head_dim;
  return cuda::map_tensor("the queries", params.batch.queries, sizeof(Bf16),
                          {{head_dim, 1, kPanelColumns},
                           {params.heads(), head_dim, params.group},
                           {params.rows, params.batch.query_stride, tile_tokens}});
}

CUtensorMap map_pages(const PagedCache& cache) {
  const KvLayout& layout = cache.layout;
  return cuda::map_tensor("the KV cache", cache.base, sizeof(Bf16),
                          {{layout.head_dim, 1, kPanelColumns},
                           {kPageTokens, layout.head_dim, kPageTokens},
                           {layout.page_elements() / layout.head_dim - kPageTokens + 1, layout.head_dim, 1},
                           {cache.max_pages, layout.page_elements(), 1}});
}

}  // namespace stoker::attention
