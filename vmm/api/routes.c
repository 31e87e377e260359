#include "vmm/api/routes.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct route *const tables[] = {
    vm_routes,
    job_routes,
};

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

    for (size_t i = 0; i < COUNT(tables); i++) {
        for (const struct route *route = tables[i]; route->path; route++) {
            request->id = match(route->path, path);
            if (request->id && !strcmp(route->method, method))
                return route;
            if (request->id && !other_method)
                other_method = route;
        }
    }
    for (size_t i = 0; i < COUNT(tables); i++) {
        for (const struct route *route = tables[i]; route->path; route++)
            suggestion_offer(&suggestion, route->path);
    }
    if (other_method)
        fail(err, -EINVAL, "%.200s does not take %.16s; did you mean %s?", path, method,
             other_method->method);
    else
        fail(err, -ENOENT, "there is no route %.200s%s", path, suggestion_text(&suggestion, ""));
    return NULL;
}

static int read_body(struct request *request, const struct route *route, const char *body,
                     size_t length, struct vmm_error *err)
{
    static const struct field nothing[] = {{0}};

    request->body = length ? schema_parse(body, length, "the body", err) : json_object();
    if (!request->body)
        return length ? err->code : fail_errno(err, "cannot read the body");
    return schema_check(request->body, route->fields ? route->fields : nothing, err);
}

static int run_handler(struct request *request, const struct route *route, struct vmm_error *err)
{
    struct monitor *monitor = request->monitor;
    int result;

    if (route->time == BEFORE_START)
        pthread_mutex_lock(&monitor->start_lock);
    request->vm = monitor->vm;
    if (route->time == BEFORE_START && request->vm)
        result = fail(err, -EBUSY, "this operation is not supported after starting the microVM");
    else if (route->time == AFTER_START && !request->vm)
        result = fail(err, -EAGAIN, "this operation is not supported before starting the microVM");
    else
        result = route->handle(request, err);
    if (route->time == BEFORE_START)
        pthread_mutex_unlock(&monitor->start_lock);
    return result;
}

void routes_dispatch(struct request *request, const char *method, const char *path,
                     const char *body, size_t length)
{
    struct vmm_error err;
    const struct route *route = find_route(request, method, path, &err);

    request->stream_fd = -1;
    if (!route || read_body(request, route, body, length, &err) ||
        run_handler(request, route, &err))
        request_fail(request, &err);
    else if (request->stream_fd >= 0)
        request->status = 101;
    else if (!request->status)
        request->status = request->reply || request->text ? 200 : 204;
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
    json_decref(request->body);
    json_decref(request->reply);
    free(request->text);
    if (request->stream_fd >= 0)
        close(request->stream_fd);
}
