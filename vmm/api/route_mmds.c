/* Firecracker's routes for the metadata store. */
#include "vmm/api/mmds.h"
#include "vmm/api/routes.h"
#include "vmm/api/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define TOO_LARGE 413

/* With start_lock held. Takes over `document`. */
static int store(struct monitor *monitor, struct vmm *vm, json_t *document, struct vmm_error *err)
{
    size_t limit = monitor->max_mmds_bytes ? monitor->max_mmds_bytes : monitor->max_body_bytes;
    char *text = json_dumps(document, JSON_COMPACT | JSON_FORMAT);
    int result = text ? 0 : fail(err, -ENOMEM, "out of memory");

    if (text && strlen(text) > limit)
        result = fail(err, -E2BIG, "the metadata would exceed %zu bytes; raise --mmds-size-limit",
                      limit);
    if (!result && vm)
        result = vmm_set_metadata(vm, text, err);
    free(text);
    json_decref(result ? document : monitor->mmds);
    if (!result)
        monitor->mmds = document;
    return result;
}

int mmds_load_file(struct monitor *monitor, const char *path, struct vmm_error *err)
{
    json_t *document = settings_read_file("metadata file", path, err);

    return document ? store(monitor, NULL, document, err) : err->code;
}

int mmds_give(struct monitor *monitor, struct vmm *vm, struct vmm_error *err)
{
    return monitor->mmds ? store(monitor, vm, json_incref(monitor->mmds), err) : 0;
}

/* RFC 7396. Takes over `target`, which may be NULL. Both were parsed within MAX_JSON_DEPTH. */
static json_t *merge(json_t *target, json_t *patch)
{
    const char *key;
    json_t *value;

    if (!json_is_object(patch) || !json_is_object(target)) {
        json_decref(target);
        if (!json_is_object(patch))
            return json_deep_copy(patch);
        target = json_object();
    }
    json_object_foreach (patch, key, value) {
        if (json_is_null(value))
            json_object_del(target, key);
        else
            put_json(target, key, merge(json_incref(json_object_get(target, key)), value));
    }
    return target;
}

static ROUTE_HANDLER(change_mmds)
{
    struct monitor *monitor = request->monitor;
    bool patches = !strcmp(request->route->method, "PATCH");
    int result;

    pthread_mutex_lock(&monitor->start_lock);
    if (patches && !monitor->mmds)
        result = fail(err, -ENODATA, "The MMDS data store is not initialized.");
    else
        result = store(monitor, monitor->vm,
                       patches ? merge(json_deep_copy(monitor->mmds), request->body)
                               : json_deep_copy(request->body),
                       err);
    pthread_mutex_unlock(&monitor->start_lock);
    if (result == -E2BIG)
        request->status = TOO_LARGE;
    return result;
}

static ROUTE_HANDLER(get_mmds)
{
    struct monitor *monitor = request->monitor;

    pthread_mutex_lock(&monitor->start_lock);
    request->reply = monitor->mmds ? json_deep_copy(monitor->mmds) : json_object();
    pthread_mutex_unlock(&monitor->start_lock);
    return 0;
}

static ROUTE_HANDLER(configure_mmds)
{
    return settings_put(request->monitor, "mmds-config", request->body, err);
}

const struct route mmds_routes[] = {
    {"GET", "/mmds", get_mmds, ANY_TIME, NULL},
    {"PUT", "/mmds", change_mmds, ANY_TIME, any_json},
    {"PATCH", "/mmds", change_mmds, ANY_TIME, any_json},
    {"PUT", "/mmds/config", configure_mmds, BEFORE_START, mmds_fields},
    {0},
};
