#include "vmm/cli/foreground.h"

#include "vmm/api/metrics.h"
#include "vmm/api/server.h"
#include "vmm/api/sockets.h"
#include "vmm/cli/confine.h"
#include "vmm/cli/detach.h"
#include "vmm/cli/ending.h"
#include "vmm/cli/exec.h"
#include "vmm/cli/home.h"
#include "vmm/cli/name.h"
#include "vmm/cli/notify.h"
#include "vmm/cli/porter.h"
#include "vmm/cli/terminal.h"
#include "vmm/cli/user.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

/* No signal tells a running job that it has been brought to the foreground. */
#define BACKGROUND_CHECK_MS 500
#define PARTING_SECONDS     2
#define REBOOT_INTERVAL_MS  1000 /* for a guest that does nothing else */

static struct {
    struct monitor monitor;
    struct vmm_console console;
    struct boot_options *guest;
    atomic_bool in_charge; /* of the VM, in the eyes of a service manager */
    int listener, agent_wait_ms;
    bool serving, confined, disposable, panic_succeeds, is_clone;
    uint64_t metrics_due_ms, reboot_due_ms;
    const struct vmm_command *command;
    pthread_t command_thread;
    int command_status;
} self = {.listener = -1, .command_status = EXIT_UNFINISHED};

void foreground_fail(const struct vmm_error *err)
{
    terminal_restore();
    if (!ending_signal())
        logger_fail(&self.monitor.logger, err->message);
    if (self.monitor.vm)
        vmm_stop(self.monitor.vm);
    home_close();
    monitor_destroy(&self.monitor);
    ending_exit(self.command ? EXIT_UNFINISHED : EXIT_FAILURE);
}

static int open_console(const struct host_options *host, struct vmm_error *err)
{
    struct vmm_console *console = &self.console;
    int log = -1;

    *console = (struct vmm_console){.input_fd = -1, .output_fd = -1};
    if (self.listener >= 0 && detach_open(name_path(), &log, err))
        return err->code;
    if (host->console_path) {
        console->output_fd =
            open(host->console_path, O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY | O_CLOEXEC, 0644);
        if (console->output_fd < 0)
            return fail_errno(err, "cannot open the console file %s", host->console_path);
    } else if (log >= 0) {
        console->output_fd = !self.command || self.command->main || host->verbose ? log : -1;
    } else if (!self.command) {
        console->output_fd = STDOUT_FILENO;
        console->input_fd = terminal_open(err);
        if (console->input_fd < 0)
            return err->code;
    } else if (host->verbose || self.command->main) {
        console->output_fd = STDERR_FILENO;
    }
    return 0;
}

static void set_up_log(const struct host_options *host)
{
    struct logger *logger = &self.monitor.logger;

    if (!host->verbose && !host->log_format.given)
        return;
    logger->level = host->verbose ? VMM_LOG_DEBUG : VMM_LOG_INFO;
    logger->format = host->log_format.value;
    /* These open files the first time, which the library's threads may not. */
    tzset();
    json_object_seed(0);
}

static int start_porter(const struct host_options *host, struct vmm_error *err)
{
    self.confined = confine_is_possible(host);
    if (self.confined) {
        confine_grant(host);
        self.monitor.admit = porter_admit;
    }
    if (!self.confined && !(host->user && self.listener >= 0))
        return 0;
    return porter_start(
        &(struct porter_options){self.listener, host->user, host->config.same_paths}, err);
}

struct monitor *foreground_open(struct host_options *host, const struct vmm_command *guest_command)
{
    struct monitor *monitor = &self.monitor;
    struct vmm_error err;

    self.command = guest_command;
    if (host->detach && detach_begin(&err))
        exit(report_error(&err));
    if (monitor_init(monitor, "", &err))
        foreground_fail(&err);
    set_up_log(host);
    self.is_clone = host->is_clone;
    self.disposable = host->disposable;
    self.panic_succeeds = host->panic_succeeds;
    self.in_charge = !host->replaced;
    self.guest = &host->guest;
    monitor->restarts = host->on_reboot == REBOOT_RESTART;
    self.agent_wait_ms = host->term_timeout_ms < INT_MAX ? (int)host->term_timeout_ms : INT_MAX;
    ending_defer_term(host->term_timeout_ms);
    ending_install(monitor->wake_fd);
    if (name_listen(monitor, host, &self.listener, &err) ||
        ((monitor->restarts || host->boots) && boot_find_kernel(self.guest, &err)) ||
        start_porter(host, &err) || open_console(host, &err) ||
        user_net_start(&host->user_net, &host->nets[0].stream_fd,
                       host->replaced || (host->has_home && host->receives), &err))
        foreground_fail(&err);

    int result = notify_open();

    if (result && fail(&err, result, "cannot reach $NOTIFY_SOCKET: %s", strerror(-result)))
        logger_write(&monitor->logger, VMM_LOG_WARNING, err.message);

    host->config.log = logger_write;
    host->config.log_opaque = &monitor->logger;
    host->config.console = &self.console;
    monitor->host = host->config;
    return monitor;
}

static struct vmm *adopt_empty_vm(const struct host_options *host)
{
    struct vmm_error err;
    struct vmm *vm;

    if (vmm_create(&host->config, &vm, &err))
        foreground_fail(&err);
    monitor_adopt(&self.monitor, vm);
    return vm;
}

struct vmm *foreground_create_vm(const struct host_options *host)
{
    struct vmm *vm = adopt_empty_vm(host);
    struct vmm_error err;

    if ((host->user && become_user(host->user, true, &err)) ||
        (self.confined && confine_files(host, &err)))
        foreground_fail(&err);
    return vm;
}

struct vmm *foreground_replace_vm(const struct host_options *host)
{
    vmm_destroy(atomic_exchange(&self.monitor.vm, NULL));

    struct vmm *vm = adopt_empty_vm(host);

    name_arrived(&self.monitor, "");
    return vm;
}

void foreground_arrived(void *unused, const char *name)
{
    (void)unused;
    porter_settle();
    name_arrived(&self.monitor, name);
    if (!atomic_exchange(&self.in_charge, true))
        notify("MAINPID=%d", getpid());
    eventfd_write(self.monitor.wake_fd, 1);
}

static void *run_guest_command(void *unused)
{
    self.command_status =
        exec_and_power_off(self.monitor.vm, self.command, self.disposable, &self.monitor.logger);
    return unused;
}

static bool has_guest(enum vmm_state state)
{
    return state != VMM_STATE_EMPTY && state != VMM_STATE_INCOMING;
}

/* The guest matters more than its control socket, so it runs on if this fails. */
static void start_serving(void)
{
    struct vmm_error err;

    self.serving = !server_start(&self.monitor, self.listener, &err);
    if (self.serving)
        return;
    logger_write(&self.monitor.logger, VMM_LOG_ERROR, err.message);

    int client = accept4(self.listener, NULL, NULL, SOCK_CLOEXEC);

    if (client >= 0) {
        close(client);
    } else if (errno != EAGAIN) {
        close(self.listener);
        self.listener = -1;
    }
}

static void own_vsock(void *unused, const struct vmm_device_info *device)
{
    (void)unused;
    if (device->kind == VMM_DEVICE_VSOCK && device->path)
        sockets_own(device->path);
}

/* Flushes the metrics if that is due. Returns how long the main loop may then sleep. */
static int keep_metrics(void)
{
    struct vmm_error lost; /* the next line counts it */
    uint64_t now = now_ms();

    if (self.monitor.metrics_fd < 0 || !self.monitor.vm)
        return -1;
    if (now >= self.metrics_due_ms) {
        metrics_flush(&self.monitor, &lost);
        self.metrics_due_ms = now + METRICS_PERIOD_MS;
    }
    return (int)(self.metrics_due_ms - now);
}

/* Returns whether there is a guest to wait for. One that has been handed over is on its way out. */
static bool begin_shutdown(struct vmm *vm, enum vmm_state state)
{
    struct logger *logger = &self.monitor.logger;
    struct vmm_error err;

    notify("STOPPING=1");
    if (!has_guest(state) || state == VMM_STATE_HANDED_OVER || home_leave())
        return has_guest(state);
    logger_write(logger, VMM_LOG_INFO, "asking the guest to shut down");
    if (!vmm_resume(vm, &err) &&
        (!vmm_ctrl_alt_del(vm, &err) || ask_to_power_off(vm, self.agent_wait_ms)))
        return true;
    fail(&err, 0, "cannot ask the guest to shut down: %s", err.message);
    if (!ending_signal()) {
        logger_write(logger, VMM_LOG_WARNING, err.message);
        ending_give_up_shutdown();
    }
    return false;
}

static void note_root(void *root, const struct vmm_device_info *device)
{
    struct vmm_disk *disk = root;

    if (device->kind == VMM_DEVICE_DISK && !disk->size)
        *disk = (struct vmm_disk){.size = sizeof(*disk), .read_only = device->read_only};
}

/* After a failure the VM has exited with it. */
static void restart(struct vmm *vm)
{
    struct monitor *monitor = &self.monitor;
    struct vmm_disk root = {0};
    struct vmm_error err;
    uint64_t now = now_ms();

    logger_write(&monitor->logger, VMM_LOG_INFO, "the guest has rebooted");
    poll(NULL, 0, now < self.reboot_due_ms ? (int)(self.reboot_due_ms - now) : 0);
    self.reboot_due_ms = now_ms() + REBOOT_INTERVAL_MS;
    vmm_list_devices(vm, note_root, &root, NULL);
    self.guest->boot.paused = false;
    pthread_rwlock_wrlock(&monitor->vm_lock);
    if ((boot_make_cmdline(self.guest, root.size ? &root : NULL, &err) ||
         vmm_reboot(vm, &self.guest->boot, &err)) &&
        monitor_is_restarting(monitor))
        foreground_fail(&err);
    pthread_rwlock_unlock(&monitor->vm_lock);
}

static void main_loop(void)
{
    struct monitor *monitor = &self.monitor;
    bool had_guest = false, shutting_down = false;

    if (self.in_charge)
        notify("READY=1\nMAINPID=%d", getpid());
    while (!ending_signal() && !monitor->stopping) {
        struct vmm *vm = monitor->vm;

        if (vm)
            vmm_take_events(vm);

        enum vmm_state state = vm ? vmm_get_state(vm) : VMM_STATE_EMPTY;

        if (!ending_shutdown_asked() && monitor_is_restarting(monitor)) {
            restart(vm);
            continue;
        }
        if (state == VMM_STATE_EXITED)
            return;
        if (has_guest(state) && !had_guest)
            vmm_list_devices(vm, own_vsock, NULL, NULL);
        had_guest = has_guest(state);
        if (self.in_charge)
            notify("STATUS=%s", vmm_state_name(state));
        if (ending_shutdown_asked() && !shutting_down &&
            !(shutting_down = begin_shutdown(vm, state)))
            return;

        /* Until there is a guest, Ctrl-C is for the monitor. */
        bool typing = had_guest && terminal_take();
        bool background = had_guest && !typing && terminal_is_open();
        int sleep_ms = (int)MIN((unsigned)keep_metrics(), (unsigned)detach_trim());
        struct pollfd fds[] = {
            {.fd = monitor->wake_fd, .events = POLLIN},
            {.fd = typing ? STDIN_FILENO : -1, .events = POLLIN},
            {.fd = self.serving ? -1 : self.listener, .events = POLLIN},
            {.fd = vm ? vmm_event_fd(vm) : -1, .events = POLLIN},
        };

        if (poll(fds, COUNT(fds), background ? BACKGROUND_CHECK_MS : sleep_ms) < 0)
            continue;
        if (fds[0].revents)
            eventfd_read(monitor->wake_fd, &(eventfd_t){0});
        if (fds[1].revents && !terminal_relay())
            return;
        if (fds[2].revents)
            start_serving();
    }
}

/* False if the command's thread is stuck, say on an output that no one reads. */
static bool join_guest_command(enum vmm_exit reason)
{
    struct timespec deadline;

    if (reason != VMM_EXIT_STOPPED)
        return !pthread_join(self.command_thread, NULL);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += PARTING_SECONDS;
    return !pthread_timedjoin_np(self.command_thread, NULL, &deadline);
}

/* A fork or a park goes on after its VM has ended, and whoever has asked for it must hear how it
 * went. */
static void finish_job(struct monitor *monitor)
{
    struct kept_job *kept = monitor_get_job(monitor, JOB_OTHER);

    if (kept && choice_index("fork|park", kept->kind) >= 0)
        vmm_job_wait(kept->job, -1, NULL);
    kept_job_release(kept);
}

void foreground_renew_identity(void)
{
    struct vmm_error err;
    int result = vmm_renew_identity(self.monitor.vm, self.monitor.id, &err);

    if (result && result != -ENODEV &&
        fail(&err, result, "the guest may still have its parent's identity: %s", err.message))
        logger_write(&self.monitor.logger, VMM_LOG_WARNING, err.message);
}

void foreground_serve(void)
{
    struct monitor *monitor = &self.monitor;
    enum vmm_exit reason = VMM_EXIT_STOPPED;
    int status = EXIT_SUCCESS;
    struct vmm_error err;

    /* Every later thread inherits the filter. */
    if (monitor->host.sandbox && vmm_confine_thread(&err))
        foreground_fail(&err);
    if (self.is_clone)
        foreground_renew_identity();
    detach_ready(monitor->id);
    if (self.command) {
        errno = pthread_create(&self.command_thread, NULL, run_guest_command, NULL);
        if (errno && fail_errno(&err, "cannot start a thread"))
            foreground_fail(&err);
    }

    main_loop();
    if (monitor->vm)
        vmm_wait(monitor->vm, 0, &reason, NULL);
    /* After an upgrade the service goes on. */
    if (self.in_charge && reason != VMM_EXIT_MIGRATED)
        notify("STOPPING=1");
    terminal_restore();
    if (ending_shutdown_asked() && ending_signal() == SIGTERM)
        logger_write(&monitor->logger, VMM_LOG_WARNING,
                     "the guest has not shut down in time, so its plug is pulled");

    struct vmm *vm = monitor->vm;
    bool failed = false, alone = true;

    if (vm) {
        struct vmm_error lost;

        vmm_stop(vm);
        failed = vmm_wait(vm, -1, &reason, &err);
        finish_job(monitor);
        metrics_flush(monitor, &lost);
    }

    const char *lost = home_close();

    if (lost && !failed) {
        failed = fail(&err, -EOWNERDEAD, "%s", lost);
        reason = VMM_EXIT_FAILED;
    }
    if (failed)
        logger_fail(&monitor->logger, err.message);
    if (failed && !(reason == VMM_EXIT_PANIC && self.panic_succeeds))
        status = EXIT_FAILURE;
    if (self.command) {
        alone = join_guest_command(reason);
        if (!alone || self.command_status != EXEC_CARRIED_ON)
            status = alone ? self.command_status : EXIT_UNFINISHED;
    }
    monitor_end(monitor, reason, ending_signal() ? 128 + ending_signal() : status,
                failed ? err.message : NULL);
    /* Where the VM has moved on, its ending is for its new monitor to tell. */
    if (reason != VMM_EXIT_MIGRATED || !name_has_passed_on())
        detach_record(monitor->ending);
    alone = server_stop() && alone;
    if (alone)
        monitor_destroy(monitor);
    if (home_lingers() && (reason == VMM_EXIT_MIGRATED || reason == VMM_EXIT_PARKED))
        ending_linger();
    ending_exit(status);
}
