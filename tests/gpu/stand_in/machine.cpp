// Runs a CUDA kernel on the CPU, one thread at a time, with blocks and threads in shuffled order.
//
// Kernels are compiled with -fsanitize=thread, which makes them report each load and store. They
// report here, not to the sanitizer, so a race or a stray access fails in every order alike.

#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace {

struct Span { uintptr_t start, stop; };
struct Access { int64_t block = -1, thread, phase; };
struct History { Access write, first_read, last_read, other_read; };

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 16;
jmp_buf scheduler, fibers[MOST_THREADS];
bool finished[MOST_THREADS];
int idle_fibers;  // A fiber is kept from one kernel to the next, unless a fault cuts it short.

void (*entry)(void*);
void* arguments;
std::vector<Span> arrays;
Span shared;
Access now;
const char* fault;
std::unordered_map<uintptr_t, History> global_history, shared_history;

void to_scheduler() {
    if (!_setjmp(fibers[now.thread])) _longjmp(scheduler, 1);
}

void fiber() {
    for (;;) {
        to_scheduler();
        entry(arguments);
        finished[now.thread] = true;
    }
}

void start_fiber(int thread) {
    static char stacks[MOST_THREADS][STACK_BYTES];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    now.thread = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
    now.thread = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread], 1);
}

void fail(const char* problem) {
    fault = problem;
    _longjmp(scheduler, 1);
}

bool races(const Access& earlier) {
    if (earlier.block < 0) return false;
    return earlier.block != now.block || (earlier.thread != now.thread && earlier.phase == now.phase);
}

void touch(uintptr_t address, int size, bool write) {
    auto holds = [&](Span span) { return span.start <= address && address + size <= span.stop; };
    if (!holds(shared) && std::none_of(arrays.begin(), arrays.end(), holds))
        fail("an access is outside its arrays");
    History& history = (holds(shared) ? shared_history : global_history)[address];
    if (races(history.write) ||
        (write && (races(history.first_read) || races(history.last_read) || races(history.other_read))))
        fail("two threads race for one element");
    if (write) {
        history.write = now;
        return;
    }
    if (history.first_read.block < 0) history.first_read = now;
    if (history.last_read.thread != now.thread) history.other_read = history.last_read;
    history.last_read = now;
}

void shuffle(std::vector<int>& order) {
    static uint64_t state = 1;
    for (size_t k = order.size(); k > 1; k--) {
        state = state * 6364136223846793005 + 1442695040888963407;
        std::swap(order[k - 1], order[(state >> 33) % k]);
    }
}

std::vector<int> shuffled(int count) {
    std::vector<int> order(count);
    for (int k = 0; k < count; k++) order[k] = k;
    shuffle(order);
    return order;
}

void run_block(int threads) {
    shared_history = {};
    std::fill_n(finished, threads, false);
    std::vector<int> order = shuffled(threads);
    for (now.phase = 0; !fault && !finished[0]; now.phase++) {
        if (now.phase) shuffle(order);
        for (int thread : order)
            if (!fault) resume(thread);
        if (!fault && std::count(finished, finished + threads, true) % threads)
            fault = "only some threads of a block reach a barrier";
    }
}

}  // namespace

extern "C" {

// Returns what went wrong, or null. The first span is the kernel's own data: its shared memory.
const char* launch(void (*kernel)(void*), void* values, int blocks, int threads, Span* spans, int count) {
    entry = kernel, arguments = values, fault = nullptr;
    shared = spans[0], arrays.assign(spans + 1, spans + count);
    global_history = {};
    while (idle_fibers < threads) start_fiber(idle_fibers++);
    for (int block : shuffled(blocks)) {
        now.block = block;
        if (!fault) run_block(threads);
    }
    if (fault) idle_fibers = 0;
    return fault;
}

unsigned block_index() { return now.block; }
unsigned thread_index() { return now.thread; }
void __syncthreads() { to_scheduler(); }

#define ACCESSES(size)                                                        \
    void __tsan_read##size(uintptr_t address) { touch(address, size, false); } \
    void __tsan_write##size(uintptr_t address) { touch(address, size, true); }
ACCESSES(1) ACCESSES(4) ACCESSES(8)
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
