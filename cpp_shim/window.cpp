// Torch's one-sided windows, made of the group's sends and receives on the CPU.
//
// A put is sent at once, and lands in the window when its target waits for the signal that comes
// with it. That is the memory model which torch calls separate.
#include "backend.h"

#ifdef C10D_BACKEND_HAS_WINDOW

#include <ATen/ATen.h>

#include <deque>

namespace rsccl {
namespace {

// Each window takes two tags, from here down.
constexpr int kFirstWindowTag = std::numeric_limits<int>::max();

// What one rank has put into this rank's window, or signalled. It lands when it is waited for.
class Arrival final : public c10d::Work {
 public:
  using Receive = std::function<void(int64_t offset, int64_t count)>;

  Arrival(at::Tensor header, Backend::WorkPtr announced, Receive receive,
          c10::intrusive_ptr<Arrival> earlier)
      : header_(std::move(header)),
        announced_(std::move(announced)),
        receive_(std::move(receive)),
        earlier_(std::move(earlier)) {}

  bool isCompleted() override { return announced_->isCompleted() && wait(); }

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    std::lock_guard lock(mutex_);
    if (receive_) {
      if (earlier_) {
        earlier_->wait(timeout);
      }
      announced_->wait(timeout);
      const auto* fields = header_.const_data_ptr<int64_t>();
      receive_(fields[0], fields[1]);
      receive_ = nullptr;
      earlier_.reset();
    }
    return true;
  }

 private:
  at::Tensor header_;
  Backend::WorkPtr announced_;
  Receive receive_;
  // The sender's data comes in order, so this must land first.
  c10::intrusive_ptr<Arrival> earlier_;
};

class Window final : public c10d::Window {
 public:
  Window(c10::intrusive_ptr<Backend> backend, int tag)
      : backend_(std::move(backend)), epoch_(backend_->epoch()), tag_(tag) {}

  // The storage is held whatever the caller asks, since a put could land in freed memory.
  void tensor_register(const at::Tensor& tensor, bool) override {
    checkEpoch(*backend_, epoch_);
    TORCH_CHECK(!tensor_.defined(), "rsccl: double registration: the window has a tensor already");
    TORCH_CHECK(tensor.layout() == at::kStrided && tensor.is_contiguous(),
                "rsccl: a window's tensor must be contiguous");
    const auto own =
        at::tensor({tensor.numel(), static_cast<int64_t>(tensor.scalar_type())}, at::kLong);
    const auto all = at::empty({backend_->getSize(), 2}, at::kLong);
    backend_->run(Operation{ffi::Kind::AllGather, own, all}, {c10d::OpType::ALLGATHER, false});
    const auto table = all.accessor<int64_t, 2>();
    for (int rank = 0; rank < backend_->getSize(); ++rank) {
      peers_.push_back({table[rank][0], static_cast<at::ScalarType>(table[rank][1])});
    }
    tensor_ = tensor.detach();
  }

  // Puts that nobody has waited for land now.
  void tensor_deregister() override {
    peer(backend_->getRank());
    const auto sent = at::empty({backend_->getSize()}, at::kLong), due = at::empty_like(sent);
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      sent.data_ptr<int64_t>()[rank] = peers_[rank].sent;
    }
    backend_->run(Operation{ffi::Kind::AllToAll, sent, due}, {c10d::OpType::ALLTOALL, false});
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      while (peers_[rank].awaited < due.const_data_ptr<int64_t>()[rank]) {
        wait_signal(rank, false, {});
      }
      if (peers_[rank].latest) {
        peers_[rank].latest->wait();
      }
    }
    for (const auto& send : std::exchange(sends_, {})) {
      send->wait();
    }
    tensor_.reset();
    peers_.clear();
  }

  Backend::WorkPtr put(const at::Tensor& tensor, int64_t rank, int64_t offset, bool,
                       const c10d::PutOptions& opts) override {
    const Peer& target = peer(rank);
    TORCH_CHECK(offset >= 0, "rsccl: a put's offset must be nonnegative, not ", offset);
    TORCH_CHECK(tensor.scalar_type() == target.dtype, "rsccl: a put of ", tensor.scalar_type(),
                " does not match the window of rank ", rank, ", which holds ", target.dtype);
    TORCH_CHECK(tensor.numel() <= target.count - offset, "rsccl: a put of ", tensor.numel(),
                " elements at ", offset, " exceeds the window size of rank ", rank, ", ",
                target.count);
    const auto copy = at::empty(tensor.sizes(), target.dtype).copy_(tensor.detach());
    return announce(rank, offset, copy, opts.timeout);
  }

  Backend::WorkPtr signal(int64_t rank, bool, const c10d::SignalOptions& opts) override {
    return announce(rank, 0, at::empty({0}, peer(rank).dtype), opts.timeout);
  }

  Backend::WorkPtr wait_signal(int64_t rank, bool isAsync,
                               const c10d::WaitSignalOptions& opts) override {
    Peer& source = peer(rank);
    const auto header = at::empty({2}, at::kLong);
    auto announced = backend_->run(Operation{ffi::Kind::Recv, {}, header, nullptr, rank, tag_},
                                   {c10d::OpType::RECV, true, opts.timeout});
    const auto receive = [backend = backend_, epoch = epoch_, flat = tensor_.view(-1), rank,
                          tag = tag_ - 1, timeout = opts.timeout](int64_t offset, int64_t count) {
      checkEpoch(*backend, epoch);
      const auto place = flat.narrow(0, offset, count);
      const auto staged = place.is_cpu() ? place : at::empty({count}, place.scalar_type());
      backend->run(Operation{ffi::Kind::Recv, {}, staged, nullptr, rank, tag},
                   {c10d::OpType::RECV, false, timeout});
      place.copy_(staged);
    };
    ++source.awaited;
    source.latest =
        c10::make_intrusive<Arrival>(header, std::move(announced), receive, source.latest);
    if (!isAsync) {
      source.latest->wait();
    }
    return source.latest;
  }

  at::Tensor map_remote_tensor(int64_t rank) override {
    peer(rank);
    TORCH_CHECK(rank == backend_->getRank(), "rsccl: only a rank's own window can be mapped");
    return tensor_;
  }

  c10d::WindowAttr get_attr(int64_t rank) override {
    peer(rank);
    return {c10d::WindowAccessType::SEPARATE};
  }

 private:
  struct Peer {
    int64_t count;
    at::ScalarType dtype;
    int64_t sent = 0;
    int64_t awaited = 0;
    c10::intrusive_ptr<Arrival> latest;
  };

  static void checkEpoch(Backend& backend, uint64_t epoch) {
    TORCH_CHECK(epoch == backend.epoch(),
                "rsccl: the group was re-formed after this window was made; make a new one");
  }

  Peer& peer(int64_t rank) {
    checkEpoch(*backend_, epoch_);
    TORCH_CHECK(tensor_.defined(), "rsccl: the window's tensor is not registered");
    TORCH_CHECK(rank >= 0 && rank < std::ssize(peers_), "rsccl: the window has no rank ", rank);
    return peers_[rank];
  }

  // `data` is a copy, so for the caller the put is over.
  Backend::WorkPtr announce(int64_t rank, int64_t offset, const at::Tensor& data,
                            Backend::Milliseconds timeout) {
    const auto header = at::tensor({offset, data.numel()}, at::kLong);
    const Operation both[] = {{ffi::Kind::Send, header, {}, nullptr, rank, tag_},
                              {ffi::Kind::Send, data, {}, nullptr, rank, tag_ - 1}};
    std::erase_if(sends_, [](const auto& send) { return send->isCompleted(); });
    sends_.push_back(backend_->run(both, {c10d::OpType::SEND, true, timeout}));
    ++peers_[rank].sent;
    return c10::make_intrusive<Work>(nullptr, c10d::OpType::SEND, at::kCPU, StashedTensors());
  }

  const c10::intrusive_ptr<Backend> backend_;
  const uint64_t epoch_;
  const int tag_;
  at::Tensor tensor_;
  std::vector<Peer> peers_;
  std::deque<Backend::WorkPtr> sends_;
};

}  // namespace

c10::intrusive_ptr<c10d::Window> Backend::new_window(const std::optional<at::Tensor>& tensor) {
  auto window = c10::make_intrusive<Window>(c10::intrusive_ptr<Backend>::reclaim_copy(this),
                                            kFirstWindowTag - 2 * windowsMade_++);
  if (tensor) {
    window->tensor_register(*tensor, true);
  }
  return window;
}

}  // namespace rsccl

#endif
