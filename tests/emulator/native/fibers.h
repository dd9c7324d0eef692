// Stacks, and switches between them that make no system call on x86-64 and AArch64.
#pragma once

#if defined(EMU_UCONTEXT) || !(defined(__x86_64__) || defined(__aarch64__))
#define EMU_UCONTEXT 1
#include <ucontext.h>
#else
extern "C" void emu_switch(void** save, void* load);
#ifdef __x86_64__
// Six registers, the return address, and the slot that a call would have pushed.
constexpr int frame_words = 8, return_word = 6;
asm(R"(.pushsection .text
.hidden emu_switch
.globl emu_switch
emu_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
.popsection)");
#else
constexpr int frame_words = 20, return_word = 11;
asm(R"(.pushsection .text
.balign 4
.hidden emu_switch
.globl emu_switch
emu_switch:
    sub sp, sp, #160
    stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
.popsection)");
#endif
#endif

namespace emu {

// The odd part keeps the tops of the stacks out of each other's cache sets.
constexpr size_t stack_bytes = (256 << 10) + 320;

struct Fiber {
    const void* stack;
    size_t size;
#ifdef EMU_UCONTEXT
    ucontext_t context;
#else
    void* top;
#endif

    void start_at(void (*function)(), char* memory) {
        stack = memory;
        size = stack_bytes;
        allow(memory, size);
#ifdef EMU_UCONTEXT
        getcontext(&context);
        context.uc_stack.ss_sp = memory;
        context.uc_stack.ss_size = size;
        makecontext(&context, function, 0);
#else
        void** frame = reinterpret_cast<void**>(memory + size) - frame_words;
        std::fill_n(frame, frame_words, nullptr);
        frame[return_word] = reinterpret_cast<void*>(function);
        top = frame;
#endif
    }
};

static Fiber host;  // the calling thread's own stack
static Fiber* running = &host;
static Fiber* previous;

// The first thing that a fiber does after each switch to it.
inline void finish_switch([[maybe_unused]] void* fake_stack) {
#ifdef EMU_SANITIZE
    __sanitizer_finish_switch_fiber(fake_stack, &previous->stack, &previous->size);
#endif
}

inline void switch_to(Fiber* next) {
    if (next == running) return;
    void* fake_stack = nullptr;
#ifdef EMU_SANITIZE
    __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->size);
#endif
    previous = running;
    running = next;
#ifdef EMU_UCONTEXT
    swapcontext(&previous->context, &next->context);
#else
    emu_switch(&previous->top, next->top);
#endif
    finish_switch(fake_stack);
}

}  // namespace emu
