// Host buffers that come straight from the operating system and go straight back to it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <string>

#include "process_local.h"

namespace offloadctl {

class OutOfHostMemory : public std::bad_alloc {
 public:
  explicit OutOfHostMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// A slab's registration with a device driver. Destroying it unregisters.
class Pin {
 public:
  virtual ~Pin() = default;
};

class Slab {
 public:
  using ByteCounter = std::shared_ptr<std::atomic<uint64_t>>;

  Slab(int64_t nbytes, ByteCounter mapped_bytes);
  // Whole pages of somebody else's memory, which has to outlive every transfer on them.
  Slab(uintptr_t address, int64_t nbytes);
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  ~Slab();

  // Throws in a forked child, where the memory is not mapped.
  uint8_t* data() const;
  // The start of a range of the slab. Throws std::invalid_argument if it is empty or sticks out.
  uint8_t* range(int64_t offset, int64_t nbytes) const;
  // The size asked for, rounded up to a page.
  uint64_t nbytes() const { return nbytes_; }

  bool pinned() const { return pinned_; }
  // Calls `register_memory` unless the slab is already pinned.
  void pin_with(const std::function<std::unique_ptr<Pin>()>& register_memory);

 private:
  const OwnerProcess owner_;
  const ByteCounter mapped_bytes_;  // null if the memory is borrowed
  const uint64_t nbytes_;
  uint8_t* const data_;
  std::mutex pin_mutex_;
  std::unique_ptr<Pin> pin_;
  std::atomic<bool> pinned_{false};
};

// Keeps no free list: memory that is not in use must not count against the process.
class SlabPool {
 public:
  std::shared_ptr<Slab> take(int64_t nbytes) { return std::make_shared<Slab>(nbytes, mapped_bytes_); }
  uint64_t mapped_bytes() const { return *mapped_bytes_; }

 private:
  const Slab::ByteCounter mapped_bytes_ = std::make_shared<std::atomic<uint64_t>>(0);
};

}  // namespace offloadctl
