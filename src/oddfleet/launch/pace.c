/* Preloaded into a rank, this lets its main thread use only the part ODDFLEET_PACE of a core.
 *
 * After each millisecond of computing the thread sleeps for what a slower device would have needed more. Time that it
 * leaves unused is lost, as on a real device, so many ranks can share a core without hiding each other's waits.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define TICK_SIGNAL SIGURG /* Ignored by default, so one that is pending does a program after exec no harm. */

static double slowness;    /* Seconds of sleep for each second of computing. */
static double computed;    /* By this thread, at the latest tick. */
static double debt;        /* Sleep that is still due. It is below 0 after a sleep that took too long. */

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void tick(int signal) {
    int error = errno;
    double cpu = now(CLOCK_THREAD_CPUTIME_ID), start = now(CLOCK_MONOTONIC);
    debt += (cpu - computed) * slowness;
    computed = cpu;
    if (debt > 0) {
        struct timespec pause = {(time_t)debt, (long)((debt - (time_t)debt) * 1e9)};
        nanosleep(&pause, NULL);
    }
    debt -= now(CLOCK_MONOTONIC) - start;
    errno = error;
}

/* A timer is not inherited, so a forked child starts its own. */
static void start_timer(void) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = TICK_SIGNAL};
    struct itimerspec every_millisecond = {{0, 1000000}, {0, 1000000}};
    timer_t timer;
    event._sigev_un._tid = syscall(SYS_gettid);
    computed = now(CLOCK_THREAD_CPUTIME_ID);
    debt = 0;
    if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) == 0) timer_settime(timer, 0, &every_millisecond, NULL);
}

__attribute__((constructor)) static void begin(void) {
    const char *pace = getenv("ODDFLEET_PACE");
    if (!pace) return;
    struct sigaction action = {.sa_handler = tick, .sa_flags = SA_RESTART};
    slowness = 1 / atof(pace) - 1;
    sigaction(TICK_SIGNAL, &action, NULL);
    pthread_atfork(NULL, NULL, start_timer);
    start_timer();
}
