/* What the thread pool needs of the operating system: locks, threads, and the size of a core's cache. */
#pragma once

#include "common.h"

/* What Linux gives a thread. macOS gives 512 KiB, and musl less. */
#define STACK_BYTES (8 << 20)

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>

typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Condition;
typedef DWORD ThreadResult;

INLINE void initLock(Lock *guard) { InitializeSRWLock(guard); }
INLINE void lock(Lock *guard) { AcquireSRWLockExclusive(guard); }
INLINE void unlock(Lock *guard) { ReleaseSRWLockExclusive(guard); }
INLINE void initCondition(Condition *condition) { InitializeConditionVariable(condition); }
INLINE void sleepOn(Condition *condition, Lock *guard) { SleepConditionVariableSRW(condition, guard, INFINITE, 0); }
INLINE void wakeAll(Condition *condition) { WakeAllConditionVariable(condition); }
INLINE void yieldCore(void) { SwitchToThread(); }
INLINE void afterFork(void (*inChild)(void)) { (void)inChild; }

INLINE bool startThread(ThreadResult (*run)(void *), void *argument)
{
    HANDLE thread = CreateThread(NULL, STACK_BYTES, run, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread)
        CloseHandle(thread);
    return thread != NULL;
}
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
typedef void *ThreadResult;

INLINE void initLock(Lock *guard) { pthread_mutex_init(guard, NULL); }
INLINE void lock(Lock *guard) { pthread_mutex_lock(guard); }
INLINE void unlock(Lock *guard) { pthread_mutex_unlock(guard); }
INLINE void initCondition(Condition *condition) { pthread_cond_init(condition, NULL); }
INLINE void sleepOn(Condition *condition, Lock *guard) { pthread_cond_wait(condition, guard); }
INLINE void wakeAll(Condition *condition) { pthread_cond_broadcast(condition); }
INLINE void yieldCore(void) { sched_yield(); }
INLINE void afterFork(void (*inChild)(void)) { pthread_atfork(NULL, NULL, inChild); }

INLINE bool startThread(ThreadResult (*run)(void *), void *argument)
{
    pthread_attr_t options;
    pthread_attr_init(&options);
    pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&options, STACK_BYTES);

    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* Ctrl-C must reach the interpreter's thread. */
    pthread_t thread;
    bool started = !pthread_create(&thread, &options, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&options);
    return started;
}
#endif

/* The bytes of second-level cache that fall to one core, or at most 0 if the system does not tell. */
#if defined(_WIN32)
INLINE Index secondLevelBytes(void)
{
    DWORD size = 0;
    GetLogicalProcessorInformation(NULL, &size);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = malloc(size);
    const Index count = parts && GetLogicalProcessorInformation(parts, &size) ? size / sizeof *parts : 0;

    Index bytes = 0;
    for (Index cache = 0; cache < count && !bytes; cache++) {
        if (parts[cache].Relationship != RelationCache || parts[cache].Cache.Level != 2)
            continue;
        Index sharers = 0;
        for (Index core = 0; core < count; core++)
            if (parts[core].Relationship == RelationProcessorCore)
                sharers += (parts[core].ProcessorMask & parts[cache].ProcessorMask) != 0;
        bytes = parts[cache].Cache.Size / greater(1, sharers);
    }
    free(parts);
    return bytes;
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

/* Some are 32 bits wide, which fill the low half. */
INLINE Index systemNumber(const char *name)
{
    int64_t number = 0;
    size_t size = sizeof number;
    return sysctlbyname(name, &number, &size, NULL, 0) ? 0 : number;
}

/* Level 0 is Apple silicon's fast cores, of which several share a cache. */
INLINE Index secondLevelBytes(void)
{
#ifdef __aarch64__
    return systemNumber("hw.perflevel0.l2cachesize") / greater(1, systemNumber("hw.perflevel0.cpusperl2"));
#else
    return systemNumber("hw.l2cachesize");
#endif
}
#else
#include <stdio.h>
#include <unistd.h>

INLINE Index secondLevelBytes(void)
{
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (sysconf(_SC_LEVEL2_CACHE_SIZE) > 0)
        return sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    /* On Arm the C library does not know. The first level's two halves come before it. */
    int kibibytes = 0;
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/cache/index2/size", "r");
    if (file) {
        if (fscanf(file, "%dK", &kibibytes) != 1)
            kibibytes = 0;
        fclose(file);
    }
    return (Index)kibibytes << 10;
}
#endif
