// The virtual clock: when each operation starts and ends, by stated rates.
//
// Whatever an operation waits for was queued before it, so its times are known as soon as it is queued itself.
// They travel in `Clock::seconds`, along the same streams and events as the order does.
#include <time.h>

#include "machine.h"

namespace simgpu {
namespace {

thread_local int emulation_depth = 0;
thread_local uint64_t counted_run = 0;
thread_local double counted_cpu_seconds = 0;

// A thread's CPU time stands still while it sleeps or other processes run.
double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

void log(Lane lane, int index, const std::string& name, double begin, double end) {
  Timing& timing = machine().timing;
  const char* lasting_name = timing.names.insert(name).first->c_str();
  timing.log.push_back({lane, index, lasting_name, begin - timing.origin, end - timing.origin});
}

void queue(Stream& stream, Lane lane, const std::string& name, double seconds) {
  Machine& m = machine();
  if (stream.queued_ends.size() == kQueueLength) {
    wait_until(stream.queued_ends.front(), kFullQueue);
    stream.queued_ends.pop_front();
  }
  spend(m.rates.launch_seconds);
  const double ready = std::max(stream.clock.seconds, m.host.seconds);
  stream.clock.seconds = book(lane, stream.device, name, ready, m.rates.least_seconds + seconds);
  stream.queued_ends.push_back(stream.clock.seconds);
}

}  // namespace

Emulation::Emulation() {
  Machine& m = machine();
  if (emulation_depth++ > 0 || !m.timing.is_running) return;
  const double used = cpu_seconds() - counted_cpu_seconds;
  const std::lock_guard lock(m.mutex);
  if (counted_run == m.timing.run) spend(used * m.rates.python_factor);
}

Emulation::~Emulation() {
  if (--emulation_depth > 0 || !machine().timing.is_running) return;
  counted_run = machine().timing.run;
  counted_cpu_seconds = cpu_seconds();
}

void start_clock(const Rates& rates) {
  Machine& m = machine();
  m.rates = rates;
  m.timing.origin = m.host.seconds = std::max(m.host.seconds, m.timing.latest);
  m.timing.log.clear();
  m.timing.busy.clear();
  ++m.timing.run;
  m.timing.is_running = true;
}

void spend(double seconds) {
  if (machine().timing.is_running) machine().host.seconds += seconds;
}

void compute_on_host(const std::string& name, double seconds) {
  Machine& m = machine();
  if (m.timing.is_running) m.host.seconds = book(Lane::kCpuKernels, 0, name, m.host.seconds, seconds);
}

void wait_until(double seconds, const std::string& reason) {
  Machine& m = machine();
  if (!m.timing.is_running || seconds <= m.host.seconds) return;
  const double awake = seconds + (reason == kFullQueue ? 0 : m.rates.wake_seconds);
  log(Lane::kHostWaits, 0, reason, m.host.seconds, awake);
  m.host.seconds = awake;
}

bool has_passed(const Clock& clock) { return !machine().timing.is_running || clock.seconds <= machine().host.seconds; }

// Streams share a lane without gain or loss: what was queued first keeps its time, and later work fills the gaps.
double book(Lane lane, int index, const std::string& name, double ready, double seconds) {
  Timing& timing = machine().timing;
  std::map<double, double>& busy = timing.busy[{lane, index}];  // begins, by their ends
  busy.erase(busy.begin(), busy.lower_bound(machine().host.seconds));
  double at = ready, begin = ready;
  for (auto next = busy.lower_bound(ready);; next = busy.erase(next)) {
    const bool fits = next == busy.end() || at + seconds < next->second;
    const double end = fits ? at + seconds : next->second;
    if (end > at) {
      log(lane, index, name, at, end);
      seconds -= end - at;
      at = end;
    }
    if (fits || seconds <= 0) break;
    begin = std::min(begin, next->second);
    at = next->first;
  }
  double& known_begin = busy.try_emplace(at, begin).first->second;
  known_begin = std::min(known_begin, begin);
  timing.latest = std::max(timing.latest, at);
  return at;
}

void time_copy(Stream& stream, bool is_upload, size_t nbytes, bool is_pageable) {
  const Rates& rates = machine().rates;
  if (!machine().timing.is_running) return;
  const double link_rate = is_upload ? rates.upload : rates.download;
  const double rate = is_pageable ? std::min(rates.pageable, link_rate) : link_rate;
  queue(stream, is_upload ? Lane::kUpload : Lane::kDownload, is_pageable ? "pageable" : "pinned", nbytes / rate);
  // The driver stages pageable memory on the calling thread. Only a small upload fits its buffer at once.
  constexpr size_t kStagingBytes = 64 << 10;
  if (is_pageable && !(is_upload && nbytes <= kStagingBytes)) wait_until(stream.clock.seconds, "pageable copy");
}

bool is_timed() { return machine().timing.is_running; }

void time_kernel(StreamId id, const std::string& name, const Work& work) {
  const auto entry = enter_for_torch();
  const Rates& rates = machine().rates;
  if (!is_timed()) return;
  // A multi-tensor kernel gives each block one chunk, and a launch takes so many blocks and tensors.
  constexpr int64_t kBlocksPerLaunch = 320, kTensorsPerLaunch = 48;
  const int64_t launches = std::max({int64_t{1}, (work.chunks + kBlocksPerLaunch - 1) / kBlocksPerLaunch,
                                     (work.list_length + kTensorsPerLaunch - 1) / kTensorsPerLaunch});
  const double occupancy = work.chunks ? std::min(1.0, work.chunks / (launches * rates.processors)) : 1;
  const double seconds = std::max(work.flops / (work.is_16_bit ? rates.flops_16_bit : rates.flops_32_bit),
                                  work.bytes / (rates.device_memory * occupancy));
  spend(work.list_length * rates.call_seconds);
  Stream& stream = stream_of(id);
  for (int64_t i = 0; i < launches; ++i) queue(stream, Lane::kKernels, name, seconds / launches);
}

void time_host_copy(StreamId id, bool is_upload, size_t nbytes, const void* host, size_t converted_bytes) {
  const bool is_pageable = converted_bytes > 0 || !is_pinned(host);
  const auto entry = enter_for_torch();
  const auto convert = [&] {
    if (converted_bytes > 0) compute_on_host("aten::copy_", converted_bytes / machine().rates.host_thread_memory);
  };
  if (is_upload) convert();
  time_copy(stream_of(id), is_upload, nbytes, is_pageable);
  if (!is_upload) convert();
}

}  // namespace simgpu
