// What the emulator tells races.cpp. A place is any address that stands for one barrier.
#pragma once

extern "C" {
void watch_block(const void* shared, const void* shared_end, const unsigned* running_thread, unsigned threads);
const char* first_race();  // of the block, or null

void release_to(const void* place);  // what the thread has done and seen is offered there
void end_phase(const void* place);   // all offers so far can be taken
void acquire_from(const void* place);

void note_read(const void* at, unsigned long bytes);
void note_write(const void* at, unsigned long bytes);
void note_atomic(const void* at, unsigned long bytes);
void note_copy(const void* to, unsigned long bytes);
void note_commit();
void note_wait(unsigned pending);
void release_copies_to(const void* place);
}
