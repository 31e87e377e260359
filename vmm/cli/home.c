#include "vmm/cli/home.h"

#include "vmm/cli/ending.h"
#include "vmm/cli/foreground.h"
#include "vmm/cli/idle.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define BUSY_LOOK_MS   10
#define IDLE_LOOK_MS   250
#define RETRY_MS       1000
#define COMPLAIN_MS    10000
#define STRANDED_MS    5000 /* for a migration to end, once its other side has left the lease */
#define PARTING_MS     10000
#define KEY_PATH_BYTES 32

static struct {
    struct home_options options;
    struct monitor *monitor;
    int link, wake_fd;
    pthread_t thread;
    bool has_thread;
    atomic_bool leaving, closing;
    struct vmm_error failure;

    /* What vmm-store has said. */
    uint64_t until_ns, holder, taker, complain_ms;
    enum store_start start;
    bool told, holds, lapsed;
    char own_address[64];
    struct store_taker call;

    struct kept_job *job; /* a migration, a save or a park */
    bool must_park;
    uint64_t failed_taker, save_due_ms, retry_ms, stranded_ms;
    struct idle idle;
} self = {.link = -1};

PRINTF_LIKE(2, 3) static void say(enum vmm_log_level level, const char *format, ...)
{
    struct vmm_error line;
    va_list words;

    va_start(words, format);
    vsnprintf(line.message, sizeof(line.message), format, words);
    va_end(words);
    make_printable(line.message);
    if (self.monitor)
        logger_write(&self.monitor->logger, level, line.message);
    else
        report_error(&line);
}

/* Takes one message. */
static int hear(struct vmm_error *err)
{
    struct store_message message;
    int result = store_receive(self.link, &message, NULL, err);

    if (result)
        return fail(err, result, "%s: %s", self.options.store.location, err->message);
    if (message.kind == STORE_NOTE && now_ms() >= self.complain_ms) {
        self.complain_ms = now_ms() + COMPLAIN_MS;
        say(VMM_LOG_WARNING, "cannot %s the lease: %s", self.holder ? "renew" : "take",
            err->message);
    } else if (message.kind == STORE_LEASE) {
        self.until_ns = message.first;
        self.holder = message.count;
    } else if (message.kind == STORE_START && message.length < sizeof(self.own_address)) {
        self.start = message.first;
        self.told = true;
        self.holds = self.start != START_RECEIVE;
        store_take(self.link, self.own_address, message.length);
    } else if (message.kind == STORE_TAKER) {
        self.taker = store_take(self.link, &self.call, sizeof(self.call)) ? 0 : message.first;
    } else if (message.kind == STORE_TAKER_GONE) {
        self.taker = 0;
        self.must_park = false;
    }
    return 0;
}

/* Takes what comes within the time, and passes the lease on to `vm`, if there is one. */
static int listen_for(struct vmm *vm, int timeout_ms, struct vmm_error *err)
{
    struct pollfd fds[] = {{self.link, POLLIN, 0}, {self.wake_fd, POLLIN, 0}};
    int result = 0;

    for (; !result && poll(fds, COUNT(fds), timeout_ms) > 0; timeout_ms = 0) {
        eventfd_read(self.wake_fd, &(eventfd_t){0});
        result = fds[0].revents ? hear(err) : 0;
    }
    if (vm) {
        vmm_run_until(vm, self.until_ns);
        self.monitor->holder = self.holder;
    }
    return result;
}

int home_open(const struct home_options *options, enum store_start *start, struct vmm_error *err)
{
    self.options = *options;
    self.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    self.link = store_connect(&options->store, "home", err);
    if (self.link < 0)
        return self.link;
    while (!self.told)
        if (listen_for(NULL, -1, err))
            return err->code;
    *start = self.start;
    return 0;
}

/* A file in memory, since the library takes a key by its path. Returns its descriptor. */
static int key_file(const char *key, char path[KEY_PATH_BYTES], struct vmm_error *err)
{
    int fd = memfd_create("key", MFD_CLOEXEC);

    snprintf(path, KEY_PATH_BYTES, "/proc/self/fd/%d", fd);
    return fd < 0 || write_fully(fd, key, strlen(key)) ? fail_errno(err, "cannot make a key file")
                                                       : fd;
}

static void drop_job(void)
{
    kept_job_release(self.job);
    self.job = NULL;
}

static int listen_for_guest(struct vmm *vm, struct vmm_error *err)
{
    const char *host = self.options.advertise ? self.options.advertise : self.own_address;
    char address[PATH_MAX], path[KEY_PATH_BYTES], name[HOST_NAME_MAX + 1] = "";
    struct store_taker call = {0};
    uint8_t secret[32];

    if (!*host && !gethostname(name, sizeof(name)))
        host = name;

    bool bare_ipv6 = *host != '[' && strchr(host, ':') != strrchr(host, ':');
    bool has_port = !bare_ipv6 && strchr(host, ':') && host[strlen(host) - 1] != ']';

    snprintf(address, sizeof(address), bare_ipv6 ? "tcp:[%s]%s" : "tcp:%s%s", host,
             has_port ? "" : ":0");
    if (getrandom(secret, sizeof(secret), 0) != sizeof(secret))
        return fail_errno(err, "cannot make a key");
    for (size_t i = 0; i < sizeof(secret); i++)
        snprintf(call.key + 2 * i, 3, "%02x", secret[i]);

    int fd = key_file(call.key, path, err);
    struct vmm_receive options = {.size = sizeof(options),
                                  .address = address,
                                  .key_file = path,
                                  .arrived = foreground_arrived};

    if (fd < 0)
        return fd;

    int result = monitor_receive(self.monitor, vm, &options, address, err);

    close(fd);
    if (result)
        return fail(err, result, "%s; --advertise says where to wait for the VM", err->message);
    snprintf(call.address, sizeof(call.address), "%.*s", (int)sizeof(call.address) - 1, address);
    say(VMM_LOG_INFO, "the VM runs elsewhere; waiting for it on %s", address);
    self.job = monitor_get_job(self.monitor, JOB_MIGRATION);
    store_send(self.link, (struct store_message){STORE_LISTENING, .length = sizeof(call)}, &call);
    return self.job ? 0 : fail(err, -ENOMEM, "out of memory");
}

/* Returns 1 if the holder has gone instead, and has not handed the VM over. */
static int take_over(struct vmm *vm, struct vmm_error *err)
{
    int result = listen_for_guest(vm, err);

    while (!result && vmm_get_state(vm) == VMM_STATE_INCOMING && !self.holds)
        result = ending_signal() || ending_shutdown_asked()
                     ? fail(err, -EINTR, "stopped before the VM had come")
                     : listen_for(vm, BUSY_LOOK_MS, err);
    if (result)
        return result;
    if (self.holds && vmm_get_state(vm) == VMM_STATE_INCOMING &&
        !vmm_job_cancel(self.job->job, err))
        return 1;
    if (vmm_get_state(vm) != VMM_STATE_EXITED)
        return 0;
    result = vmm_job_wait(self.job->job, -1, err);
    return result ? fail(err, result, "cannot take the VM over: %s", err->message) : 0;
}

static int resume(struct vmm *vm, struct vmm_error *err)
{
    int fd = store_pass_socket(self.link, STORE_RESTORE);

    if (fd < 0)
        return fail(err, fd, "vmm-store has ended");
    say(VMM_LOG_INFO, "resuming the VM from %s", self.options.store.location);

    int result = vmm_restore(
        vm, &(struct vmm_restore){.size = sizeof(struct vmm_restore), .store_fd = fd}, err);

    close(fd);
    return result;
}

static int start_save(struct vmm *vm, bool park, struct vmm_job **job, struct vmm_error *err)
{
    struct vmm_snapshot options = {.size = sizeof(options),
                                   .flags = park ? VMM_PARK : VMM_WITH_DISKS,
                                   .store_fd = store_pass_socket(self.link, STORE_SAVE),
                                   .store_holder = self.holder};

    if (options.store_fd < 0)
        return fail(err, options.store_fd, "vmm-store has ended");

    int result = vmm_snapshot(vm, &options, job, err);

    close(options.store_fd);
    return result;
}

static int start_handover(struct vmm *vm, struct vmm_job **job, struct vmm_error *err)
{
    char path[KEY_PATH_BYTES];
    struct vmm_migrate options = {.size = sizeof(options),
                                  .address = self.call.address,
                                  .key_file = path,
                                  .name = self.monitor->named ? self.monitor->id : NULL,
                                  .flags = VMM_WITH_DISKS};

    if (strncmp(options.address, "tcp:", strlen("tcp:")) != 0)
        return fail(err, -EINVAL, "the taker's address is not TCP");

    int fd = key_file(self.call.key, path, err),
        result = fd < 0 ? fd : vmm_migrate(vm, &options, job, err);

    if (fd >= 0)
        close(fd);
    return result;
}

/* A taker that is still there after two failures is out of reach, and gets the VM from the store.
 */
static void note_failed_handover(const struct vmm_error *err)
{
    say(VMM_LOG_WARNING, "cannot hand the VM over to %s: %s", self.call.address, err->message);
    self.must_park = self.taker && self.failed_taker == self.taker;
    self.failed_taker = self.taker;
    self.taker = 0;
}

static bool is_job(const char *kind)
{
    return !strcmp(self.job->kind, kind);
}

/* Returns a failure of the VM itself. */
static int watch_job(struct vmm *vm, struct vmm_error *err)
{
    int result = vmm_job_wait(self.job->job, 0, err);
    bool alone = is_job("incoming") ? self.holds : is_job("outgoing") && !self.taker;
    struct vmm_job_status status = {.size = sizeof(status)};

    if (result == -EINPROGRESS) {
        vmm_job_get_status(self.job->job, &status, NULL);
        if (!alone || strcmp(status.phase, "reconnecting") != 0)
            self.stranded_ms = now_ms() + STRANDED_MS;
        if (now_ms() >= self.stranded_ms)
            return fail(err, -EOWNERDEAD,
                        "the other host has gone in the middle of the handover; the next start "
                        "resumes the last save");
        /* A handover is quicker than any save. */
        if (is_job("outgoing") ? alone : !is_job("incoming") && self.taker && !self.must_park)
            vmm_job_cancel(self.job->job, err);
        return 0;
    }
    if (is_job("incoming") && !result)
        store_send(self.link, (struct store_message){.kind = STORE_ARRIVED}, NULL);
    else if (is_job("outgoing") && result)
        note_failed_handover(err);
    else if (result && result != -ECANCELED && vmm_get_state(vm) != VMM_STATE_EXITED)
        say(VMM_LOG_WARNING, "cannot save the VM: %s", err->message);
    if (result && result != -ECANCELED)
        self.retry_ms = now_ms() + RETRY_MS;
    if (result && is_job("snapshot"))
        self.save_due_ms = 0;
    drop_job();
    return 0;
}

static void start_job(struct vmm *vm)
{
    const struct home_options *options = &self.options;
    bool hand_over = self.taker && !self.must_park;
    bool park = self.leaving || self.must_park ||
                (options->park_ms && idle_for_ms(&self.idle, vm) >= options->park_ms);
    struct vmm_job *job = NULL;
    struct vmm_error err;

    if (!hand_over && !park && !(options->save_ms && now_ms() >= self.save_due_ms))
        return;

    int result = hand_over ? start_handover(vm, &job, &err) : start_save(vm, park, &job, &err);

    if (result && result != -EBUSY && hand_over)
        note_failed_handover(&err);
    if (result) {
        self.retry_ms = now_ms() + IDLE_LOOK_MS;
        return;
    }
    self.save_due_ms = now_ms() + options->save_ms;
    self.stranded_ms = now_ms() + STRANDED_MS;
    self.job = monitor_keep_job(self.monitor, hand_over ? JOB_MIGRATION : JOB_OTHER, job,
                                hand_over ? "outgoing"
                                : park    ? "park"
                                          : "snapshot");
}

static void tell_of_lapse(void)
{
    struct timespec now;

    clock_gettime(CLOCK_BOOTTIME, &now);

    bool lapsed = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec >= self.until_ns;

    if (lapsed != self.lapsed)
        say(VMM_LOG_WARNING, "%s",
            lapsed ? "the guest stands still until its lease is renewed"
                   : "the lease is renewed, and the guest runs on");
    self.lapsed = lapsed;
}

static int step(struct vmm *vm, struct vmm_error *err)
{
    enum vmm_state state = vmm_get_state(vm);
    int result = listen_for(vm, 0, err);

    /* The taker has the lease as soon as it has all of the VM, which is before this side hears. */
    if (result && state == VMM_STATE_HANDED_OVER && self.job)
        vmm_job_wait(self.job->job, STRANDED_MS, NULL);
    if (result)
        return result;
    if (state == VMM_STATE_RUNNING)
        tell_of_lapse();
    if (self.job && (result = watch_job(vm, err)))
        return result;
    if (!self.job && self.holds && now_ms() >= self.retry_ms &&
        (state == VMM_STATE_RUNNING || state == VMM_STATE_PAUSED))
        start_job(vm);
    return 0;
}

static void *keep_home(void *unused)
{
    struct monitor *monitor = self.monitor;
    struct pollfd fds[] = {{self.link, POLLIN, 0}, {self.wake_fd, POLLIN, 0}};
    struct vmm_error err;

    for (int result = monitor->host.sandbox ? vmm_confine_thread(&err) : 0; !self.closing;) {
        pthread_rwlock_rdlock(&monitor->vm_lock);
        if (!result)
            result = step(monitor->vm, &err);
        if (result && vmm_get_state(monitor->vm) != VMM_STATE_EXITED) {
            self.failure = err;
            vmm_stop(monitor->vm);
        }
        pthread_rwlock_unlock(&monitor->vm_lock);
        if (result)
            break;
        poll(fds, COUNT(fds), self.job ? BUSY_LOOK_MS : IDLE_LOOK_MS);
    }
    return unused;
}

int home_start(struct monitor *monitor, const struct host_options *host, struct vmm_error *err)
{
    struct vmm *vm = foreground_create_vm(host);

    self.monitor = monitor;

    int result = listen_for(vm, 0, err);

    if (!result && host->receives && (result = self.holds ? 1 : take_over(vm, err)) == 1) {
        drop_job();
        vm = foreground_replace_vm(host);
        result = listen_for(vm, 0, err);
    }
    if (!result && !self.job && self.start == START_BOOT && host->receives)
        return fail(err, -EAGAIN,
                    "the VM has ended elsewhere, and was never saved; start it again");
    if (!result && !self.job && self.start == START_RESTORE)
        result = resume(vm, err);
    if (result)
        return result;
    self.save_due_ms = now_ms() + self.options.save_ms;
    errno = pthread_create(&self.thread, NULL, keep_home, NULL);
    self.has_thread = !errno;
    return errno ? fail_errno(err, "cannot start a thread") : 0;
}

bool home_leave(void)
{
    self.leaving = true;
    return self.has_thread && !eventfd_write(self.wake_fd, 1);
}

bool home_lingers(void)
{
    return self.options.linger;
}

const char *home_close(void)
{
    struct pollfd link = {self.link, POLLIN, 0};
    char rest[4096];

    if (self.link < 0)
        return NULL;
    self.closing = true;
    eventfd_write(self.wake_fd, 1);
    if (self.has_thread)
        pthread_join(self.thread, NULL);
    drop_job();
    /* Whoever ends this process's group next should find the lease given up. */
    shutdown(self.link, SHUT_WR);
    while (poll(&link, 1, PARTING_MS) > 0 && read(self.link, rest, sizeof(rest)) > 0)
        continue;
    self.link = -1;
    return self.failure.code ? self.failure.message : NULL;
}
