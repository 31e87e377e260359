#include "vmm/cli/ending.h"

#include "vmm/api/sockets.h"
#include "vmm/api/support.h"
#include "vmm/cli/porter.h"
#include "vmm/cli/terminal.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/time.h>
#include <unistd.h>

#define GRACE_SECONDS 4

static atomic_int requested, fatal, forbidden_call = -1;
static atomic_bool shutting_down;
static struct itimerval shutdown_time;
static int wake = -1;

static void clean_up(void)
{
    terminal_restore();
    sockets_remove_owned();
    porter_dismiss();
}

static _Noreturn void die_by(int number)
{
    sigset_t set;

    sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    raise(number);
    _exit(128 + number);
}

static _Noreturn void report_violation(void)
{
    const char *name = vmm_syscall_name(forbidden_call);
    char line[256] = "vmm: the sandbox stopped the system call ";

    strncat(line, name ? name : "(unknown)", 64);
    strncat(line, "; please report this, and use --no-sandbox meanwhile\n", 64);
    write_fully(STDERR_FILENO, line, strlen(line));
    _exit(EXIT_FAILURE);
}

/* Most threads are confined too tightly to clean up, so they have the main thread do it. */
static void on_crash(int number)
{
    atomic_compare_exchange_strong(&fatal, &(int){0}, number);
    if (gettid() == getpid()) {
        clean_up();
    } else {
        tgkill(getpid(), getpid(), SIGABRT);
        for (int i = 0; i < GRACE_SECONDS; i++)
            sleep(1);
    }
    if (forbidden_call >= 0)
        report_violation();
    die_by(fatal);
}

static void on_violation(int number, siginfo_t *info, void *context)
{
    (void)context;
    if (info->si_code > 0) /* from the kernel, not from kill() */
        atomic_compare_exchange_strong(&forbidden_call, &(int){-1}, info->si_syscall);
    on_crash(number);
}

static void on_request(int number)
{
    int saved = errno, first = 0;

    if (number == SIGTERM && timerisset(&shutdown_time.it_value) && !requested) {
        if (!atomic_exchange(&shutting_down, true))
            setitimer(ITIMER_REAL, &shutdown_time, NULL);
        eventfd_write(wake, 1);
        errno = saved;
        return;
    }
    if (number == SIGALRM && shutting_down && !requested)
        number = SIGTERM;
    if (!atomic_compare_exchange_strong(&requested, &first, number)) {
        /* timeout(1) and a closing terminal signal twice; only a person or the timer insists. */
        if (number == SIGALRM || number == SIGINT)
            on_crash(first);
        return;
    }
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_sec = GRACE_SECONDS}, NULL);
    eventfd_write(wake, 1);
    errno = saved;
}

static void on_continue(int number)
{
    int saved = errno;

    (void)number;
    eventfd_write(wake, 1);
    errno = saved;
}

static void handle(int number, void (*handler)(int))
{
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
}

void ending_install(int wake_fd)
{
    static const int requests[] = {SIGINT,    SIGTERM, SIGUSR1, SIGUSR2, SIGALRM,
                                   SIGVTALRM, SIGXCPU, SIGPWR,  SIGIO,   SIGSTKFLT};
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGQUIT};
    static const int ignored[] = {SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU};
    static char spare_stack[64 * 1024];
    struct sigaction before;

    wake = wake_fd;
    sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof(spare_stack)}, NULL);
    for (size_t i = 0; i < COUNT(requests); i++)
        handle(requests[i], on_request);
    for (int number = SIGRTMIN + 1; number <= SIGRTMAX; number++)
        handle(number, on_request);
    for (size_t i = 0; i < COUNT(ignored); i++)
        handle(ignored[i], SIG_IGN);

    /* What nohup, a profiler or a sanitizer has set up stays. */
    for (size_t i = 0; i < COUNT(crashes); i++) {
        if (!sigaction(crashes[i], NULL, &before) && !(before.sa_flags & SA_SIGINFO))
            handle(crashes[i], on_crash);
    }
    if (!sigaction(SIGHUP, NULL, &before) && before.sa_handler == SIG_DFL)
        handle(SIGHUP, on_request);
    if (!sigaction(SIGPROF, NULL, &before) && before.sa_handler == SIG_DFL)
        handle(SIGPROF, on_request);

    sigaction(SIGCONT, &(struct sigaction){.sa_handler = on_continue, .sa_flags = SA_RESTART},
              NULL);
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_violation, .sa_flags = SA_SIGINFO},
              NULL);
}

void ending_defer_term(uint64_t ms)
{
    shutdown_time.it_value = (struct timeval){(time_t)(ms / 1000), (suseconds_t)(ms % 1000 * 1000)};
}

bool ending_shutdown_asked(void)
{
    return shutting_down;
}

void ending_give_up_shutdown(void)
{
    on_request(SIGALRM);
    shutting_down = false;
}

int ending_signal(void)
{
    return requested;
}

void ending_linger(void)
{
    clean_up();
    while (!requested && !shutting_down)
        sleep(1);
}

void ending_exit(int status)
{
    clean_up();
    if (requested)
        die_by(requested);
    exit(status);
}
