// What the simulated machine offers to the torch backend. Every call is thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace simgpu {

constexpr int kDeviceCount = 2;

using Handle = uintptr_t;

struct StreamId {
  int device;
  Handle handle;  // 0 is the device's default stream
};

// One operation: the nth on the stream that owns this slot.
struct Stamp {
  size_t slot;
  uint64_t tick;
};

// A vector clock: the operations of each stream that are known to have finished, and when the last one did.
class Clock {
 public:
  bool covers(Stamp stamp) const { return stamp.tick <= (stamp.slot < ticks_.size() ? ticks_[stamp.slot] : 0); }
  bool covers(const Clock& other) const {
    for (size_t slot = 0; slot < other.ticks_.size(); ++slot) {
      if (!covers({slot, other.ticks_[slot]})) return false;
    }
    return true;
  }
  void join(Stamp stamp) {
    if (stamp.slot >= ticks_.size()) ticks_.resize(stamp.slot + 1);
    ticks_[stamp.slot] = std::max(ticks_[stamp.slot], stamp.tick);
  }
  void join(const Clock& other) {
    for (size_t slot = 0; slot < other.ticks_.size(); ++slot) join({slot, other.ticks_[slot]});
    seconds = std::max(seconds, other.seconds);
  }

  double seconds = 0;  // on the virtual clock

 private:
  std::vector<uint64_t> ticks_;
};

struct Span {
  char* begin;
  char* end;

  size_t size() const { return end - begin; }
  bool overlaps(Span other) const { return begin < other.end && other.begin < end; }
  bool contains(Span other) const { return begin <= other.begin && other.end <= end; }
};

struct Access {
  Span span;
  bool writes;
};

struct Statistic {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void add(int64_t nbytes) {
    allocated += nbytes;
    peak = std::max(peak, current += nbytes);
  }
  void remove(int64_t nbytes) {
    freed += nbytes;
    current -= nbytes;
  }
};

struct ByPool {
  Statistic all, small_pool, large_pool;

  void add(bool is_small, int64_t amount) {
    all.add(amount);
    (is_small ? small_pool : large_pool).add(amount);
  }
  void remove(bool is_small, int64_t amount) {
    all.remove(amount);
    (is_small ? small_pool : large_pool).remove(amount);
  }
};

// Named as in torch.cuda.memory_stats().
struct Statistics {
  ByPool allocation, segment, inactive_split;
  ByPool allocated_bytes, reserved_bytes, active_bytes, inactive_split_bytes, requested_bytes;
  int64_t num_alloc_retries = 0, num_ooms = 0, num_device_alloc = 0, num_device_free = 0;
};

// Mirrored field for field in library.py.
struct Limits {
  int64_t capacity_bytes = int64_t{4} << 30;
  int64_t neighbour_bytes = 0;
  double memory_fraction = 1.0;
};

struct Memory : Limits {
  Statistics statistics;

  int64_t reserved_bytes() const { return statistics.reserved_bytes.all.current; }
  int64_t free_bytes() const { return capacity_bytes - neighbour_bytes - reserved_bytes(); }
};

// What one of torch's kernels has to do.
struct Work {
  double bytes = 0;  // read and written
  double flops = 0;  // of matrix products
  bool is_16_bit = false;
  int64_t list_length = 0, chunks = 0;  // of a multi-tensor kernel
};

// While one lives, this thread's CPU time is the simulator's, and does not pass on the virtual clock.
class Emulation {
 public:
  Emulation();
  Emulation(const Emulation&) = delete;
  ~Emulation();
};

struct OutOfMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

void* allocate(StreamId stream, size_t nbytes);
void deallocate(void* address);
void record_stream(void* address, StreamId stream);
void empty_cache();
Memory memory_of(int device);
void reset_peaks(int device);
void reset_accumulated(int device);
bool is_pinned(const void* address);
// For torch's own pinned memory. False if the budget has no room for it.
bool pin_for_torch(void* address, size_t nbytes);
void unpin_for_torch(void* address);

// False for so many bytes on a hollow machine, which neither computes nor copies them.
bool has_contents(size_t nbytes);

// Announces a kernel that the caller is about to run: lands the copies it waits for and looks for races.
void launch(StreamId stream, const std::string& name, const std::vector<Access>& accesses);

// These let time pass for a kernel or a copy that `launch` has announced.
bool is_timed();
void time_kernel(StreamId stream, const std::string& name, const Work& work);
// `converted_bytes` are those that the CPU reads and writes to change the dtype.
void time_host_copy(StreamId stream, bool is_upload, size_t nbytes, const void* host, size_t converted_bytes);

Handle create_torch_stream(int device);
Clock record(StreamId stream);
void wait(StreamId stream, const Clock& event);
void synchronize(const Clock& event, const std::string& reason);
bool query(const Clock& event);
void synchronize_device(int device);

void report_violation(const std::string& message);

}  // namespace simgpu
