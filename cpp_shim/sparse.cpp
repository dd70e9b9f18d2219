// all_reduce of a sparse tensor: every rank gathers all entries, and torch adds them up.
#include <ATen/ATen.h>
#include <c10/util/hash.h>

#include "backend.h"

namespace rsccl {

// It returns only when all ranks have called, because their sizes decide what to allocate.
Backend::WorkPtr Backend::allreduce_sparse(List& tensors, const c10d::AllreduceOptions& opts) {
  TORCH_CHECK_VALUE(tensors.size() == 1 && tensors[0].is_sparse(),
                    "rsccl: a sparse all_reduce takes one sparse COO tensor");
  TORCH_CHECK_VALUE(opts.reduceOp.op_ == c10d::ReduceOp::SUM,
                    "rsccl: all_reduce: a sparse tensor can only be reduced with SUM");
  at::NoGradGuard noGrad;
  const CallOptions callOptions{c10d::OpType::_ALLREDUCE_SPARSE, false, opts.timeout};
  const auto own = tensors[0].coalesce();

  const auto shape = c10::get_hash(own.sizes().vec(), own.sparse_dim());
  const auto header = at::tensor({own._nnz(), static_cast<int64_t>(shape)}, at::kLong);
  const auto headers = at::empty({size_, 2}, at::kLong);
  runNow(Operation{ffi::Kind::AllGather, header, headers}, callOptions);
  const auto table = headers.accessor<int64_t, 2>();
  std::vector<int64_t> counts;
  for (int rank = 0; rank < size_; ++rank) {
    TORCH_CHECK_WITH(DistBackendError, table[rank][1] == table[rank_][1],
                     "rsccl: all_reduce: rank ", rank_, " has a sparse tensor of shape ",
                     own.sizes(), " with ", own.sparse_dim(), " sparse dimensions, and rank ", rank,
                     " a different one");
    counts.push_back(table[rank][0]);
  }

  const auto gatherRows = [&](const at::Tensor& rows) {
    auto sizes = rows.sizes().vec();
    sizes[0] = c10::sum_integers(counts);
    const auto all = rows.new_empty(sizes);
    runNow(Operation{ffi::Kind::AllGather, rows, {all, counts}}, callOptions);
    return all;
  };
  const auto indices = gatherRows(own._indices().t()).t();
  const auto values = gatherRows(own._values());
  tensors[0].copy_(
      at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce());

  auto work = c10::make_intrusive<Work>(nullptr, callOptions.type, own.device(),
                                        StashedTensors{.results = {tensors[0]}});
  work->start();
  return work;
}

}  // namespace rsccl
