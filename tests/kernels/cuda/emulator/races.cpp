// Finds accesses to shared memory that no barrier puts in order, whether or not they changed a result.
//
// Each thread has a vector clock. So that a cp.async is unordered until it is waited for, even in its own thread, it
// counts as the write of a second agent. Shuffles and tensor-core instructions order nothing.
// g++'s -fsanitize=thread reports the kernels' loads and stores. Its own runtime is not used: it would have to be
// preloaded into Python, and knows no copies that land late.
#include "races.h"

#include <algorithm>
#include <array>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

constexpr unsigned MOST_THREADS = 1024, LINE = 16;
using Clock = std::array<unsigned, 2 * MOST_THREADS>;  // agent 2t is thread t, and 2t + 1 its copies
enum Kind { READ, WRITE, ATOMIC, KINDS };

struct Access { unsigned time; unsigned short agent, bytes; };  // a bit for each byte of the line
struct Line { unsigned long block; std::vector<Access> accesses[KINDS]; };
struct Place { Clock offered, ready; };
// Times never start afresh, so what an earlier block knew orders nothing in this one.
struct Thread { Clock seen; unsigned now = 1, copies_now = 1; std::vector<unsigned> groups; };

Thread threads[MOST_THREADS];
std::vector<Line> lines;
std::unordered_map<const void*, Place> places;
const char* start;
unsigned long size, block;
const unsigned* running;
unsigned agents;
std::string race;

void merge(Clock& into, const Clock& from) {
  for (unsigned i = 0, count = agents; i < count; i++) into[i] = std::max(into[i], from[i]);
}

std::string describe(int kind, unsigned agent) {
  const char* const names[] = {"a read", "a write", "an atomic"};
  return (agent % 2 ? "a copy" : names[kind]) + (" by thread " + std::to_string(agent / 2));
}

void check_line(unsigned long index, unsigned short bytes, Kind kind, bool copied) {
  Line& line = lines[index];
  if (line.block != block) {
    line.block = block;
    for (auto& accesses : line.accesses) accesses.clear();
  }
  const Thread& own = threads[*running];
  const unsigned short self = 2 * *running, agent = self + copied;
  for (int other = 0; other < KINDS; other++) {
    if (other == kind && kind != WRITE) continue;
    for (Access& earlier : line.accesses[other]) {
      if (earlier.bytes & bytes && earlier.agent != self && earlier.time > own.seen[earlier.agent] && race.empty()) {
        race = describe(kind, agent) + " races with " + describe(other, earlier.agent) + " near byte " +
               std::to_string(index * LINE);
      }
      if (kind == WRITE) earlier.bytes &= ~bytes;
    }
    if (kind == WRITE) std::erase_if(line.accesses[other], [](const Access& earlier) { return !earlier.bytes; });
  }
  line.accesses[kind].push_back({copied ? own.copies_now : own.now, agent, bytes});
}

inline void check(const void* address, unsigned long bytes, Kind kind, bool copied = false) {
  for (unsigned long at = (const char*)address - start, end = at + bytes; at < size && at < end;) {
    const unsigned long count = std::min(end - at, LINE - at % LINE);
    check_line(at / LINE, ((1 << count) - 1) << at % LINE, kind, copied);
    at += count;
  }
}

}  // namespace

extern "C" {
void watch_block(const void* shared, const void* shared_end, const unsigned* running_thread, unsigned count) {
  start = (const char*)shared, size = (const char*)shared_end - start, running = running_thread, agents = 2 * count;
  lines.resize(std::max(lines.size(), size / LINE + 1));
  block++, race.clear();
  for (unsigned i = 0; i < count; i++) threads[i].groups.clear();
}
const char* first_race() { return race.empty() ? nullptr : race.c_str(); }

void release_to(const void* place) {
  Clock& offered = places[place].offered;
  merge(offered, threads[*running].seen);
  offered[2 * *running] = threads[*running].now++;
}
void release_copies_to(const void* place) { places[place].offered[2 * *running + 1] = threads[*running].copies_now++; }
void end_phase(const void* place) { merge(places[place].ready, places[place].offered); }
void acquire_from(const void* place) { merge(threads[*running].seen, places[place].ready); }

void note_read(const void* at, unsigned long bytes) { check(at, bytes, READ); }
void note_write(const void* at, unsigned long bytes) { check(at, bytes, WRITE); }
void note_atomic(const void* at, unsigned long bytes) { check(at, bytes, ATOMIC); }
void note_copy(const void* to, unsigned long bytes) { check(to, bytes, WRITE, true); }
void note_commit() { threads[*running].groups.push_back(threads[*running].copies_now++); }
void note_wait(unsigned pending) {
  Thread& own = threads[*running];
  unsigned& landed = own.seen[2 * *running + 1];
  if (own.groups.size() > pending) landed = std::max(landed, own.groups.rbegin()[pending]);
}

void __tsan_init() {}
void __tsan_read_range(const void* at, unsigned long bytes) { check(at, bytes, READ); }
void __tsan_write_range(const void* at, unsigned long bytes) { check(at, bytes, WRITE); }
#define HOOKS(BYTES)                                              \
  void __tsan_read##BYTES(const void* at) { check(at, BYTES, READ); } \
  void __tsan_write##BYTES(const void* at) { check(at, BYTES, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
}
