// The one machine, its behaviour across fork, and its log of violations.
#include "machine.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>

namespace simgpu {
namespace {

void* map_shared(size_t nbytes) {
  void* address = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) throw std::runtime_error("the host has no memory left for the simulated GPU");
  return address;
}

// Shared with forked children, so that the parent sees their violations too.
struct ViolationLog {
  std::atomic<size_t> length;
  char lines[64 << 10];
};
ViolationLog* const violation_log = new (map_shared(sizeof(ViolationLog))) ViolationLog{};

// Never destroyed: tensors are still being freed while the process exits.
Machine* const the_machine = new Machine;

[[maybe_unused]] const bool booted = [] {
  for (int device = 0; device < kDeviceCount; ++device) {
    machine().devices[device].default_stream = &machine().streams.at(create_torch_stream(device));
  }
  const auto in_child = [] {
    machine().forked = true;
    machine().mutex.unlock();
  };
  return pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); }, in_child) == 0;
}();

}  // namespace

Mapping::Mapping(size_t nbytes) {
  span.begin = static_cast<char*>(map_shared(nbytes));
  span.end = span.begin + nbytes;
  madvise(span.begin, nbytes, MADV_DONTFORK);
}

Mapping::~Mapping() {
  if (!machine().forked) munmap(span.begin, span.size());
}

Machine& machine() { return *the_machine; }

Entry enter_for_torch() {
  if (machine().forked) throw std::runtime_error("Cannot re-initialize simgpu in forked subprocess");
  return {};
}

// Counters, scalars and probes keep their values.
bool has_contents(size_t nbytes) { return !machine().is_hollow || nbytes < (64 << 10); }

void report_violation(const std::string& message) {
  const std::string line = message + "\n";
  const size_t offset = violation_log->length.fetch_add(line.size());
  if (offset + line.size() < sizeof violation_log->lines) line.copy(violation_log->lines + offset, line.size());
}

const char* read_violations() { return violation_log->lines; }

void clear_violations() {
  std::memset(violation_log->lines, 0, sizeof violation_log->lines);
  violation_log->length = 0;
}

}  // namespace simgpu
