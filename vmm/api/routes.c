#include "vmm/api/routes.h"

#include "vmm/api/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONGEST_PATH 256

const struct route *const route_tables[] = {
    vm_routes, job_routes, setup_routes, device_routes, memory_routes, mmds_routes, NULL,
};

const struct field any_json[] = {{0}};

const struct lacking_route lacking_routes[] = {
    {"/pmem", LACKING_PMEM},
    {"/hotplug", LACKING_HOTPLUG},
    {"/balloon/hinting", LACKING_HINTING},
    {0},
};

static int refuse_lacking(const char *path, struct vmm_error *err)
{
    for (const struct lacking_route *route = lacking_routes; route->path; route++) {
        size_t length = strlen(route->path);

        if (!strncmp(path, route->path, length) && (!path[length] || path[length] == '/'))
            return schema_refuse(route->feature, err);
    }
    return 0;
}

/* Clients that join URLs by hand leave slashes doubled, or one at the end. */
static int tidy_path(const char *path, char tidy[LONGEST_PATH], struct vmm_error *err)
{
    size_t length = 0;

    if (strlen(path) >= LONGEST_PATH)
        return fail(err, -ENAMETOOLONG, "the path is longer than %d bytes", LONGEST_PATH - 1);
    for (; *path; path++) {
        if (*path != '/' || (path[1] != '/' && (path[1] || !length)))
            tidy[length++] = *path;
    }
    tidy[length] = '\0';
    return 0;
}

/* Returns what a final "*" stands for, or the end of the path, or NULL if they differ. */
static const char *match(const char *pattern, const char *path)
{
    size_t fixed = strcspn(pattern, "*");
    const char *rest = path + fixed;

    if (strncmp(pattern, path, fixed) != 0)
        return NULL;
    return (pattern[fixed] ? *rest && !strchr(rest, '/') : !*rest) ? rest : NULL;
}

static const struct route *find_route(struct request *request, const char *method, const char *path,
                                      struct vmm_error *err)
{
    struct suggestion suggestion = {.typed = path};
    const struct route *other_method = NULL;

    for (size_t i = 0; route_tables[i]; i++) {
        for (const struct route *route = route_tables[i]; route->path; route++) {
            request->id = match(route->path, path);
            if (request->id && !strcmp(route->method, method))
                return route;
            if (request->id && !other_method)
                other_method = route;
        }
    }
    for (size_t i = 0; route_tables[i]; i++) {
        for (const struct route *route = route_tables[i]; route->path; route++)
            suggestion_offer(&suggestion, route->path);
    }
    if (other_method)
        fail(err, -EINVAL, "%.200s does not take %.16s; did you mean %s?", path, method,
             other_method->method);
    else
        fail(err, -ENOENT, "there is no route %.200s%s", path, suggestion_text(&suggestion, ""));
    return NULL;
}

/* A query has only texts, so those that read as numbers become them. */
static void add_query(json_t *body, json_t *query)
{
    const char *key;
    json_t *text;

    json_object_foreach (query, key, text) {
        json_t *number = json_loads(json_string_value(text), JSON_DECODE_ANY, NULL);

        json_object_set(body, key, json_is_integer(number) ? number : text);
        json_decref(number);
    }
}

static int read_body(struct request *request, const struct route *route, const char *body,
                     size_t length, struct vmm_error *err)
{
    static const struct field nothing[] = {{0}};

    bool parsed = length || route->fields == any_json;

    request->body = parsed ? schema_parse(body, length, "the body", err) : json_object();
    if (!request->body)
        return parsed ? err->code : fail_errno(err, "cannot read the body");
    if (route->fields == any_json)
        return 0;
    if (route->fields && !strcmp(route->method, "GET"))
        add_query(request->body, request->query);
    return schema_check(request->body, route->fields ? route->fields : nothing, err);
}

int request_run(struct request *request, const struct route *route, struct vmm_error *err)
{
    struct monitor *monitor = request->monitor;
    int result;

    if (route->time == BEFORE_START)
        pthread_mutex_lock(&monitor->start_lock);
    request->vm = monitor->vm;
    if (monitor->admit && request->body && route->time == AFTER_START)
        monitor->admit(request->client_fd, request->body);
    /* Firecracker's clients match these two messages. */
    if (route->time == BEFORE_START && request->vm)
        result = fail(err, -EBUSY,
                      "The requested operation is not supported after starting the microVM.");
    else if (route->time == AFTER_START && !request->vm)
        result = fail(err, -EAGAIN,
                      "The requested operation is not supported before starting the microVM.");
    else
        result = route->handle(request, err);
    if (route->time == BEFORE_START)
        pthread_mutex_unlock(&monitor->start_lock);
    return result;
}

static int run_between_reboots(struct request *request, struct vmm_error *err)
{
    struct monitor *monitor = request->monitor;

    pthread_rwlock_rdlock(&monitor->vm_lock);

    int result = request_run(request, request->route, err);

    if (result && monitor_is_restarting(monitor)) {
        result = fail(err, -EAGAIN, "the guest is rebooting; try again");
        request->status = 503;
    }
    pthread_rwlock_unlock(&monitor->vm_lock);
    return result;
}

void routes_dispatch(struct request *request, const char *method, const char *path,
                     const char *body, size_t length)
{
    struct vmm_error err;
    char tidy[LONGEST_PATH];
    const struct route *route = NULL;

    if (!tidy_path(path, tidy, &err) && !refuse_lacking(tidy, &err))
        route = find_route(request, method, tidy, &err);
    request->route = route;
    request->stream_fd = -1;
    if (!route || read_body(request, route, body, length, &err) ||
        run_between_reboots(request, &err))
        request_fail(request, &err);
    else if (request->stream_fd >= 0)
        request->status = 101;
    else if (!request->status)
        request->status = request->reply || request->text ? 200 : 204;
    request->id = NULL;
}

int request_check_id(const struct request *request, const char *key, struct vmm_error *err)
{
    if (text_is(request->body, key, request->id))
        return 0;
    return fail(err, -EINVAL, "the path has the id '%.100s', but %s is '%.100s'", request->id, key,
                get_text(request->body, key));
}

void request_fail(struct request *request, const struct vmm_error *err)
{
    json_decref(request->reply);
    free(request->text);
    request->text = NULL;
    request->reply = json_pack("{so}", "fault_message", printable_json(err->message));
    if (request->status < 400)
        request->status = 400;
}

void request_free(struct request *request)
{
    json_decref(request->query);
    json_decref(request->body);
    json_decref(request->reply);
    free(request->text);
    if (request->stream_fd >= 0)
        close(request->stream_fd);
}
