// The knobs and gauges that tests reach through ctypes.
#include "machine.h"

using namespace simgpu;

// Mirrored field for field in library.py.
struct Counters {
  Totals totals;
  int64_t pinned_bytes, copies_in_flight, live_streams, live_events, context_retains;
};

// So is this.
struct SegmentInfo {
  int64_t device, address, pool, total_size, allocated_size, active_size;
};

extern "C" {

// Whatever is still alive (tensors, streams, registrations) stays so, since its owner will come to free it.
void simgpu_reset() {
  Machine& m = machine();
  {
    const std::lock_guard lock(m.mutex);
    m.timing.is_running = false;
    m.copies.clear();  // dropped, not finished: their host memory may be gone
    for (size_t slot = 0; slot < m.slots.size(); ++slot) m.host.join({slot, m.slots[slot].last_tick});
    for (Device& device : m.devices) {
      device.routes.clear();
      release_cache(device);
      std::erase_if(device.pools, [](const auto& entry) {
        return entry.second.holders == 0 && entry.second.reserved_bytes.all.current == 0;
      });
      static_cast<Limits&>(device) = {};
    }
    m.totals = {};
    m.is_hollow = m.integrated = m.refuses_pinning = false;
    m.allocator_scale = 0;
    m.pinning_budget_bytes = INT64_MAX;
    clear_violations();
  }
  for (int device = 0; device < kDeviceCount; ++device) {
    reset_peaks(device);
    reset_accumulated(device);
  }
}

bool simgpu_set_capacity(int index, int64_t nbytes) {
  const std::lock_guard lock(machine().mutex);
  Device& device = machine().devices[index];
  release_cache(device);
  if (nbytes < device.reserved_bytes() + device.neighbour_bytes) return false;
  device.capacity_bytes = nbytes;
  return true;
}

bool simgpu_set_neighbour_bytes(int index, int64_t nbytes) {
  const std::lock_guard lock(machine().mutex);
  Device& device = machine().devices[index];
  if (nbytes < 0 || nbytes > device.capacity_bytes - device.reserved_bytes()) return false;
  device.neighbour_bytes = nbytes;
  return true;
}

void simgpu_set_memory_fraction(int index, double fraction) {
  const std::lock_guard lock(machine().mutex);
  machine().devices[index].memory_fraction = fraction;
}

void simgpu_set_integrated(bool integrated) {
  const std::lock_guard lock(machine().mutex);
  machine().integrated = integrated;
}

bool simgpu_is_integrated() {
  const std::lock_guard lock(machine().mutex);
  return machine().integrated;
}

void simgpu_refuse_pinning(bool refuse) {
  const std::lock_guard lock(machine().mutex);
  machine().refuses_pinning = refuse;
}

bool simgpu_is_forked() { return machine().forked; }

void simgpu_set_pinning_budget(int64_t nbytes) {
  const std::lock_guard lock(machine().mutex);
  machine().pinning_budget_bytes = nbytes;
}

void simgpu_set_allocator_scale(int64_t scale) {
  const std::lock_guard lock(machine().mutex);
  for (Device& device : machine().devices) release_cache(device);
  machine().allocator_scale = scale;
}

void simgpu_make_hollow() { machine().is_hollow = true; }

Limits simgpu_limits(int index) { return memory_of(index); }

void simgpu_hold_pool(int index, PoolId id, bool use_on_oom, bool no_split) {
  const std::lock_guard lock(machine().mutex);
  Pool& pool = machine().devices[index].pools[id];
  ++pool.holders;
  pool.use_on_oom |= use_on_oom;
  pool.no_split |= no_split;
}

void simgpu_release_pool(int index, PoolId id, bool empties_cache) {
  const Entry entry;
  Device& device = machine().devices[index];
  --device.pools.at(id).holders;
  if (empties_cache) release_segments(device, id);
}

void simgpu_begin_route(int index, PoolId id, bool for_all_threads) {
  const std::lock_guard lock(machine().mutex);
  const auto thread = for_all_threads ? std::nullopt : std::optional(std::this_thread::get_id());
  machine().devices[index].routes.push_back({id, thread});
}

void simgpu_end_route(int index, PoolId id) {
  const std::lock_guard lock(machine().mutex);
  auto& routes = machine().devices[index].routes;
  const auto last = std::find_if(routes.rbegin(), routes.rend(), [&](const Route& route) { return route.pool == id; });
  if (last != routes.rend()) routes.erase(std::next(last).base());
}

// The next pool after `id` with its statistics, or 0.
PoolId simgpu_next_pool(int index, PoolId id, ByPool* reserved_bytes) {
  const std::lock_guard lock(machine().mutex);
  const auto& pools = machine().devices[index].pools;
  const auto next = pools.upper_bound(id);
  if (next == pools.end()) return kDefaultPool;
  *reserved_bytes = next->second.reserved_bytes;
  return next->first;
}

// Describes up to `most` segments, and returns how many there are.
int64_t simgpu_segments(SegmentInfo* infos, int64_t most) {
  const std::lock_guard lock(machine().mutex);
  int64_t count = 0;
  for (const Device& device : machine().devices) {
    for (const auto& [serial, segment] : device.segments) {
      if (count++ >= most) continue;
      const Span span = segment.memory.span;
      int64_t active = span.size(), retired = 0;
      for (const auto& [begin, end] : segment.gaps) active -= end - begin;
      for (const Block& block : device.retired) retired += block.segment == &segment ? block.span.size() : 0;
      const auto address = reinterpret_cast<int64_t>(span.begin);
      infos[count - 1] = {segment.device, address, segment.pool, span.end - span.begin, active - retired, active};
    }
  }
  return count;
}

void simgpu_start_clock(const Rates* rates) {
  const Entry entry;
  start_clock(*rates);
}

double simgpu_now() {
  const Entry entry;
  return machine().host.seconds - machine().timing.origin;
}

double simgpu_stream_ends(int index, Handle handle) {
  const Entry entry;
  return catch_up(stream_of({index, handle})).seconds - machine().timing.origin;
}

void simgpu_compute_on_host(const char* name, double seconds) {
  const Entry entry;
  compute_on_host(name, seconds);
}

double simgpu_use_disk(int index, const char* name, double delay_seconds, double seconds) {
  const Entry entry;
  return book(Lane::kDisk, index, name, machine().host.seconds + delay_seconds, seconds) - machine().timing.origin;
}

void simgpu_wait_until(double seconds, const char* reason) {
  const Entry entry;
  wait_until(machine().timing.origin + seconds, reason);
}

// Copies up to `most` intervals, and returns how many there are.
int64_t simgpu_intervals(Interval* intervals, int64_t most) {
  const Entry entry;
  const auto& log = machine().timing.log;
  std::copy_n(log.begin(), std::min<int64_t>(most, log.size()), intervals);
  return log.size();
}

Counters simgpu_counters() {
  Machine& m = machine();
  const std::lock_guard lock(m.mutex);
  Counters counters{m.totals};
  for (auto& [base, registration] : m.registrations) {
    if (!registration.belongs_to_torch) counters.pinned_bytes += registration.span.size();
  }
  counters.copies_in_flight = m.copies.size();
  for (auto& [handle, stream] : m.streams) counters.live_streams += !stream.belongs_to_torch;
  counters.live_events = m.events.size();
  for (const Device& device : m.devices) counters.context_retains += device.context_retains;
  return counters;
}

const char* simgpu_violations() { return read_violations(); }

}  // extern "C"
