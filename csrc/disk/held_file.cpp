#include "disk/held_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <mutex>
#include <stdexcept>
#include <string>

#include "posix.h"

namespace offloadctl {
namespace {

// Held across every fork, so that the child finds a list that matches its descriptors.
std::mutex list_mutex;
HeldFile* list_head = nullptr;
std::once_flag fork_handlers_installed;

}  // namespace

HeldFile::HeldFile(int callers_fd) {
  const int flags = fcntl(callers_fd, F_GETFL);
  struct stat status;
  if (flags < 0 || fstat(callers_fd, &status) != 0)
    throw std::invalid_argument("file descriptor " + std::to_string(callers_fd) + " is not open");
  direct_ = (flags & O_DIRECT) != 0;
  disk_ = status.st_dev;

  std::call_once(fork_handlers_installed, [] {
    pthread_atfork([] { list_mutex.lock(); }, [] { list_mutex.unlock(); }, close_all_in_child);
  });
  const std::lock_guard lock(list_mutex);
  fd_ = fcntl(callers_fd, F_DUPFD_CLOEXEC, 0);
  if (fd_ < 0) throw_os_error(errno, "cannot duplicate a file descriptor");
  next_ = list_head;
  if (next_) next_->previous_ = this;
  list_head = this;
}

void HeldFile::close() noexcept {
  if (fd_ < 0) return;
  const std::lock_guard lock(list_mutex);
  (previous_ ? previous_->next_ : list_head) = next_;
  if (next_) next_->previous_ = previous_;
  ::close(fd_);
  fd_ = -1;
}

void HeldFile::close_all_in_child() noexcept {
  for (; list_head; list_head = list_head->next_) {
    ::close(list_head->fd_);
    list_head->fd_ = -1;
  }
  list_mutex.unlock();
}

}  // namespace offloadctl
