// Helper threads, which leave every signal to the main one.
#pragma once

#include <pthread.h>
#include <signal.h>

// As pthread_create: returns 0 or an errno value.
static inline int thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}
