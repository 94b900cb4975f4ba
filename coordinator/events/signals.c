// Signal handlers.
#include "coordinator/events/signals.h"

#include <signal.h>
#include <stddef.h>

static volatile sig_atomic_t stop_signal;

static void on_stop(int signal_number) {
    stop_signal = signal_number;
}

static sigset_t request_signal(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    return signals;
}

void signals_install(void) {
    // Blocked in every thread and reward child to come, so that it interrupts and kills nothing.
    sigset_t request = request_signal();
    sigprocmask(SIG_BLOCK, &request, NULL);
    struct sigaction stop = {.sa_handler = on_stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) // under nohup it stays ignored
        sigaction(SIGHUP, &stop, NULL);
    signal(SIGCHLD, SIG_DFL); // if it came ignored, no child could be waited for
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); // a file too large is an error like a full disk
}

bool signals_take_request(void) {
    sigset_t request = request_signal();
    return sigtimedwait(&request, NULL, &(struct timespec){0}) == SIGUSR1;
}

int signals_stop(void) {
    return stop_signal;
}
