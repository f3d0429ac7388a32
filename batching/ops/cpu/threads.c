// Shares a kernel's work among torch's threads, and runs a recording's calls in a row.
#include <sched.h>
#include <stdatomic.h>
#include "vectors.h"

// From the OpenMP runtime that torch has loaded. The threads of a second one would fight torch's for the cores.
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);

typedef struct { Task *task; const void *job; long items, threads; atomic_long next; } Work;
typedef struct { int (*kernel)(const void *); const void *job; } Call;
typedef struct { long threads; const Call *calls; long count; } Calls;
typedef struct { const Calls *given; _Atomic(Work *) posted; atomic_int arrived, busy, finished; int failed; } Team;
static _Thread_local Team *led_team;  // the team that this thread leads, during a replay

// Shares shrink as the work runs out, so a thread reads long stretches, and none waits long for one that was preempted.
static void take_shares(void *data) {
    for (Work *work = data;;) {
        long share = MAX(1, (work->items - work->next) / (2 * work->threads)), first = atomic_fetch_add(&work->next, share);
        if (first >= work->items) return;
        for (long item = first; item < MIN(first + share, work->items); item++) work->task(work->job, item);
    }
}

void parallel_for(Task *task, const void *job, long items, long threads, long cycles) {
    Work work = {task, job, items, threads};
    if (threads < 2 || items < 2 || cycles < (led_team ? 4000 : 40000)) EACH(item, items) task(job, item);
    else if (!led_team) GOMP_parallel(take_shares, &work, threads, 0);
    else {
        led_team->posted = &work;
        take_shares(&work);
        led_team->posted = NULL;
        while (led_team->busy) sched_yield();
    }
}

// The first thread makes the calls, and posts their work. The others stay awake between calls, which OpenMP's do not once a process has several teams.
static void join_team(void *data) {
    Team *team = data;
    if (!team->arrived++) {
        const Call *calls = team->given->calls;
        led_team = team;
        EACH(i, team->given->count) if ((team->failed = calls[i].kernel(calls[i].job))) break;
        led_team = NULL;
        team->finished = 1;
    }
    for (; !team->finished; sched_yield()) if (team->posted) {
        team->busy++;  // before reading the work, which ends when none is busy
        Work *work = team->posted;
        if (work) take_shares(work), team->posted = NULL;
        team->busy--;
    }
}

int run_calls(const Calls *given) {
    Team team = {given};
    return GOMP_parallel(join_team, &team, given->threads, 0), team.failed;
}
