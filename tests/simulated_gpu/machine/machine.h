// The simulated machine's state. One lock guards all of it, and the functions here expect it to be held.
#pragma once

#include <atomic>
#include <compare>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "simulator.h"

namespace simgpu {

constexpr size_t kGranuleBytes = 512;
// A real launch queue is finite too: when it is full, the host blocks.
constexpr size_t kQueueLength = 1024;
constexpr char kFullQueue[] = "full queue";

// Memory that RLIMIT_DATA does not count and that a forked child cannot reach.
class Mapping {
 public:
  explicit Mapping(size_t nbytes);
  Mapping(const Mapping&) = delete;
  ~Mapping();
  Span span;
};

struct Stream {
  int device;
  size_t slot;
  bool syncs_with_default;  // created without CU_STREAM_NON_BLOCKING
  bool belongs_to_torch = false;
  Clock clock;              // what its next operation runs after
  Clock freed;              // the last uses of all the memory that was freed on it
  std::deque<double> queued_ends;
};

struct Use {
  Access access;
  Stamp stamp;
  bool is_copy;
  std::string name;
};

using PoolId = int64_t;
constexpr PoolId kDefaultPool = 0;

// A CUDA graph's private pool, or a MemPool.
struct Pool {
  int64_t holders = 0;
  bool use_on_oom = false, no_split = false;
  ByPool reserved_bytes;
};

struct Route {
  PoolId pool;
  std::optional<std::thread::id> thread;  // a capture takes every thread's allocations
};

// What one cudaMalloc gives.
struct Segment {
  Segment(size_t nbytes, uint64_t serial, int device, Stream* owner, PoolId pool, bool is_small)
      : memory(nbytes), serial(serial), device(device), owner(owner), pool(pool), is_small(is_small) {}

  Mapping memory;
  uint64_t serial;
  int device;
  Stream* owner;
  PoolId pool;
  bool is_small;
  std::map<char*, char*> gaps;  // ends, by their begins
};

// A free part of a segment. The order puts the best fit first, and breaks ties alike in every run.
struct Gap {
  PoolId pool;
  bool is_small;
  Stream* owner;
  size_t nbytes;
  uint64_t segment_serial = 0;
  char* begin = nullptr;

  auto operator<=>(const Gap&) const = default;
};

struct Block {
  Span span;
  Segment* segment;
  size_t requested_bytes = 0;
  Clock usable_after;                   // see "Note: reuse is stream-ordered" in allocator.cpp
  std::vector<Use> uses;                // those that a later use could still race with
  std::vector<StreamId> other_streams;  // named by record_stream
  Clock reusable_after;                 // their work when it was freed
};

// A copy lands when its device side happens, and stays in flight until the host has waited for it.
struct Copy {
  bool is_upload;
  Span host;
  Span device;
  Stamp stamp;
  Clock clock;  // itself and all that it runs after
  bool landed = false;
  std::optional<uint64_t> source_hash;  // of an upload's host bytes when it was enqueued
  std::unique_ptr<Mapping> held_back;   // a landed download's bytes, hidden from the host
};

struct Registration {
  Span span;
  int device;
  bool portable;
  bool belongs_to_torch = false;
};

struct Device : Memory {
  int64_t context_retains = 0;
  Stream* default_stream;
  Clock destroyed_streams;  // their work outlives them
  std::map<uint64_t, Segment> segments;
  std::set<Gap> gaps;
  std::list<Block> retired;  // freed, and perhaps still in use on other streams
  std::map<PoolId, Pool> pools;
  std::vector<Route> routes;
};

struct Event {
  int device;
  Clock clock;
  int polls = 0;
};

struct Totals {
  int64_t uploaded_bytes = 0, downloaded_bytes = 0, pageable_copies = 0, allocations = 0, device_syncs = 0;
  int64_t registrations = 0;
};

// Mirrored field for field, and explained, in rates.py.
struct Rates {
  double flops_16_bit, flops_32_bit, device_memory, processors;
  double upload, download, pageable, pinning;
  double host_memory, host_thread_memory, disk_read, disk_write, disk_seconds;
  double least_seconds, launch_seconds, call_seconds, segment_seconds, wake_seconds, python_factor;
};

// Both are mirrored in clock.py.
enum class Lane : int { kHostWaits, kCpuKernels, kKernels, kUpload, kDownload, kDisk };

struct Interval {
  Lane lane;
  int index;  // of the device or the disk
  const char* name;
  double begin, end;
};

struct Timing {
  std::atomic<bool> is_running = false;
  std::atomic<uint64_t> run = 0;
  double origin = 0, latest = 0;  // time never goes back, since streams and events outlive a run
  std::map<std::pair<Lane, int>, std::map<double, double>> busy;
  std::vector<Interval> log;
  std::set<std::string> names;
};

struct Machine {
  std::mutex mutex;
  Device devices[kDeviceCount];
  std::map<char*, Block> blocks;  // live allocations
  std::map<char*, Registration> registrations;
  int64_t pinned_bytes = 0, pinning_budget_bytes = INT64_MAX;
  std::list<Copy> copies;  // in flight, oldest first

  struct Slot {
    uint64_t last_tick = 0;
    bool in_use = false;
  };
  std::vector<Slot> slots;
  std::map<Handle, Stream> streams;
  std::map<Handle, Event> events;
  Handle next_handle = 0x1000;  // never reused, so a stale handle is always noticed
  Clock host;

  uint64_t last_segment_serial = 0;
  int64_t allocator_scale = 0;  // divides the allocator's sizes; with 0, every block has a segment of its own size

  Rates rates{};
  Timing timing;
  std::atomic<bool> is_hollow = false;

  Totals totals;
  bool initialised = false, forked = false, integrated = false, refuses_pinning = false;
};

Machine& machine();

// Holds the lock for a call that takes part in the host's time.
struct Entry {
  Emulation emulation;
  std::lock_guard<std::mutex> lock{machine().mutex};
};

// For one of torch's calls, which a forked child must not make.
Entry enter_for_torch();

const char* read_violations();
void clear_violations();

Handle create_stream(int device, bool syncs_with_default);
Stream& stream_of(StreamId id);
const Clock& catch_up(Stream& stream);
Stamp advance(Stream& stream);
Clock all_work_on(int device);
void host_waits_for(const Clock& clock, const std::string& reason);

void enqueue_copy(Stream& stream, bool is_upload, Span host, Span device, bool is_pageable);
void land(Copy& copy);
void land_copies_before(const Clock& clock);
void finish_copies_before(const Clock& clock);

Block* block_holding(Span span);
void release_cache(Device& device);
void check_and_remember(Block& block, const Clock& clock, Use use);

void scribble(Span span);
Device& device_of(const Segment& segment);
size_t segment_bytes_for(size_t nbytes);
std::optional<Block> take_cached(Stream& stream, PoolId pool, size_t nbytes);
std::optional<Block> take_new(Stream& stream, PoolId pool, size_t nbytes);
void give_back(Segment& segment, Span span);
void release_segments(Device& device, std::optional<PoolId> only);

void start_clock(const Rates& rates);
void spend(double seconds);
void compute_on_host(const std::string& name, double seconds);
void wait_until(double seconds, const std::string& reason);
bool has_passed(const Clock& clock);
double book(Lane lane, int index, const std::string& name, double ready, double seconds);
void time_copy(Stream& stream, bool is_upload, size_t nbytes, bool is_pageable);

}  // namespace simgpu
