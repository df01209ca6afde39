#pragma once

#include <sys/types.h>

namespace offloadctl {

// A transfer's own duplicate of a descriptor. Without it, a file closed in mid-transfer could have
// its number reused, and the remaining writes would land in an unrelated file. Forked children
// close the duplicates at once, so they never keep a swap file's space alive.
class HeldFile {
 public:
  // Throws std::invalid_argument if `callers_fd` is not open.
  explicit HeldFile(int callers_fd);
  HeldFile(const HeldFile&) = delete;
  HeldFile& operator=(const HeldFile&) = delete;
  ~HeldFile() { close(); }

  int fd() const { return fd_; }
  bool direct() const { return direct_; }
  // The same for the files of one file system.
  dev_t disk() const { return disk_; }
  void close() noexcept;

 private:
  static void close_all_in_child() noexcept;

  int fd_ = -1;
  bool direct_ = false;
  dev_t disk_ = 0;
  HeldFile* previous_ = nullptr;
  HeldFile* next_ = nullptr;
};

}  // namespace offloadctl
