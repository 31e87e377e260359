/*
 * The control API without its transport. Each request runs on a thread of its own, so a handler
 * may block; one that can for long gives up once monitor->closing is set.
 */
#pragma once

#include "vmm/api/monitor.h"
#include "vmm/api/schema.h"
#include "vmm/api/support.h"

#define JSON_FORMAT    JSON_REAL_PRECISION(15)
#define MAX_HEAT_CELLS 16384

struct request {
    struct monitor *monitor;
    int client_fd; /* to notice that the client has gone, and to show who it is */
    json_t *query; /* the URL's arguments, as texts; may be NULL */
    const struct route *route;
    struct vmm *vm;  /* NULL while there is none */
    const char *id;  /* what the route's final "*" matched */
    json_t *body;    /* checked against the route's fields */
    unsigned status; /* 0 for the usual: 200 with a reply, 204 without, 400 after an error */

    /* A handler sets at most one of these, and the server frees it. */
    json_t *reply;
    char *text;    /* in Prometheus's format */
    int stream_fd; /* is passed to the client */
};

/* Returns 0, or a negative errno after filling `err`. */
typedef int route_handler(struct request *request, struct vmm_error *err);

/* Defines a route_handler, some of which cannot fail. */
#define ROUTE_HANDLER(name)                                                                        \
    int name(struct request *request, struct vmm_error *err __attribute__((unused)))

enum route_time {
    ANY_TIME,
    BEFORE_START, /* such requests run one at a time */
    AFTER_START,  /* request->vm is set */
};

/* In place of fields: a body of any shape. */
extern const struct field any_json[];

/* A table of routes ends with a zeroed one. */
struct route {
    const char *method, *path;
    route_handler *handle;
    enum route_time time;
    const struct field *fields; /* of the body, or of a GET's query; NULL if it takes none */
};

/* Firecracker's routes for what vmm lacks, each with all that is below it. Ends with NULLs. */
extern const struct lacking_route {
    const char *path, *feature;
} lacking_routes[];

extern const struct route vm_routes[], job_routes[], setup_routes[], device_routes[],
    memory_routes[], mmds_routes[];

/* All of them, and then NULL. */
extern const struct route *const route_tables[];

/* Answers a request whose `monitor` is set. It always ends with a status. */
void routes_dispatch(struct request *request, const char *method, const char *path,
                     const char *body, size_t length);

/* Runs a route's handler, if now is its time. */
int request_run(struct request *request, const struct route *route, struct vmm_error *err);

/* Firecracker has a device's id both in the path and under `key` in the body. They must agree. */
int request_check_id(const struct request *request, const char *key, struct vmm_error *err);

/* Makes the error the request's answer. */
void request_fail(struct request *request, const struct vmm_error *err);

void request_free(struct request *request);

/* A vmm_device_fn that appends to a JSON array. */
void append_device(void *list, const struct vmm_device_info *device);

/* Progress so far, or the result. */
json_t *migration_report(const struct kept_job *migration);

/* The body of GET /stats, or NULL after an error. */
json_t *stats_report(struct monitor *monitor, struct vmm_error *err);

/* Writes a snapshot and waits for it. `report` may be NULL. */
int take_snapshot(struct request *request, const struct vmm_snapshot *options, json_t **report,
                  struct vmm_error *err);
