/* Several callers drive the thread pool at once, for ThreadSanitizer to watch.
 *
 * Tasks touch plain memory, so any ordering that the pool fails to give shows as a race. With an argument, all
 * workers share one scratch slot: a real race, which shows that the sanitizer is awake. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "threads.h"

enum { CALLERS = 3, ROUNDS = 1500, MOST_TASKS = 40, MOST_WORKERS = 5 };

static bool shareScratch;

typedef struct {
    Index round, threads, *results, *scratch;
} Job;

static void runTask(const void *argument, Index task, Index worker)
{
    const Job *job = argument;
    if (worker >= job->threads)
        exit(2);
    job->scratch[shareScratch ? 0 : worker]++;
    job->results[task] += job->round + task;
    if (job->round % 25 == 0)
        usleep(50); /* Lets the other workers in, even on one core. */
}

static void *call(void *argument)
{
    unsigned seed = (uintptr_t)argument;
    for (Index round = 1; round <= ROUNDS; round++) {
        Index results[MOST_TASKS] = {0}, scratch[MOST_WORKERS] = {0}, done = 0;
        Index tasks = rand_r(&seed) % MOST_TASKS, threads = 1 + rand_r(&seed) % MOST_WORKERS;
        parallelFor(runTask, &(Job){round, threads, results, scratch}, tasks, threads);

        for (Index task = 0; task < MOST_TASKS; task++)
            if (results[task] != (task < tasks ? round + task : 0))
                exit(3);
        for (Index worker = 0; worker < MOST_WORKERS; worker++)
            done += scratch[worker];
        if (done != tasks)
            exit(4);
        if (round % 300 == 0)
            usleep(50000); /* Lets the workers fall asleep. */
    }
    return NULL;
}

int main(int count, char **arguments)
{
    shareScratch = count > 1;
    pthread_t callers[CALLERS];
    for (uintptr_t i = 0; i < CALLERS; i++)
        if (pthread_create(&callers[i], NULL, call, (void *)i))
            return 1;
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i], NULL);
    return 0;
}
