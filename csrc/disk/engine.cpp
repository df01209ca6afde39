#include "disk/engine.h"

#include <mutex>
#include <optional>
#include <stdexcept>

#include "disk/uring_thread.h"
#include "disk/worker_pool.h"

namespace offloadctl {

// Blocking calls need a thread for each request in flight. Behind a ring, workers mostly checksum.
constexpr size_t kBlockingWorkerCount = 8;
constexpr size_t kChecksumWorkerCount = 4;

struct DiskEngine::Threads {
  explicit Threads(const std::string& kind) {
    if (kind == "io_uring") {
      ring.emplace(workers.emplace(kChecksumWorkerCount));
    } else if (kind == "threads") {
      workers.emplace(kBlockingWorkerCount);
    } else {
      throw std::invalid_argument("the engine must be 'io_uring' or 'threads', not '" + kind + "'");
    }
  }

  void submit(TransferState& transfer) {
    const std::lock_guard lock(mutex);
    if (!workers) throw std::runtime_error("the disk engine is closed");
    RequestQueue requests = transfer.start();
    while (Request* request = requests.pop()) {
      // Buffered I/O blocks to flush and drop its pages, so a ring has nothing to offer it.
      if (ring && request->file->direct()) {
        ring->submit(*request);
      } else {
        workers->submit(*request);
      }
    }
  }

  void stop() {
    const std::lock_guard lock(mutex);
    ring.reset();
    workers.reset();
  }

  std::mutex mutex;
  std::optional<WorkerPool> workers;
  std::optional<UringThread> ring;  // feeds the workers, so it must stop before them
};

DiskEngine::DiskEngine(std::string kind) : name_(std::move(kind)), threads_(new Threads(name_)) {}

DiskEngine::~DiskEngine() = default;

std::unique_ptr<Transfer> DiskEngine::submit(Direction direction, std::vector<Segment> segments,
                                             bool with_checksums) {
  Threads& threads = threads_.get();
  auto transfer = std::make_unique<Transfer>(direction, std::move(segments), with_checksums);
  threads.submit(transfer->state_.get());
  return transfer;
}

void DiskEngine::close() {
  if (threads_.is_reachable()) threads_->stop();
}

}  // namespace offloadctl
