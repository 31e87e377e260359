/* Serves a snapshot's pages to a monitor, with a thread for each of its lines. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/bitmap.h"
#include "vmm/base/util.h"
#include "vmm/store/head.h"
#include "vmm/store/pin.h"
#include "vmm/store/reader.h"
#include "vmm/store/verbs.h"

#define MAX_LINES      32
#define KEPT_FRAMES    16 /* unpacked, by each line */
#define RECORD_MS      10000
#define RECORD_STEP_MS 500
#define RECORD_SHARE   4  /* of memory, at most */
#define TOLERANCE      32 /* a record that misses less than one page in this many is left alone */

struct line {
    int fd;
    bool busy;                  /* under the lock: the monitor waits for its answer */
    uint32_t kept[KEPT_FRAMES]; /* one more than the frame's number */
    uint8_t pages[KEPT_FRAMES][FRAME_BYTES];
};

static struct {
    struct store *store;
    struct manifest manifest;
    struct reader *reader;
    struct pin pin;
    uint64_t *record; /* the working set, with what the guest has since had to wait for */
    uint64_t recorded_pages;
    pthread_mutex_t lock;
    struct line *lines[MAX_LINES];
    unsigned line_count;
} self = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void tell_lines(void *unused, const char *trouble)
{
    (void)unused;
    pthread_mutex_lock(&self.lock);
    for (unsigned i = 0; i < self.line_count; i++)
        if (self.lines[i]->busy)
            store_send_text(self.lines[i]->fd, STORE_NOTE, 0, trouble);
    pthread_mutex_unlock(&self.lock);
}

static void set_busy(struct line *line, bool busy)
{
    pthread_mutex_lock(&self.lock);
    line->busy = busy;
    pthread_mutex_unlock(&self.lock);
}

static int gather(struct line *line, const struct store_message *request, uint8_t *data,
                  struct vmm_error *err)
{
    const struct manifest *manifest = &self.manifest;
    size_t size = manifest->outline.page_bytes;

    for (uint64_t page = request->first; page < request->first + request->count;
         page++, data += size) {
        uint32_t frame = manifest->slots[page] / FRAME_PAGES, at = frame % KEPT_FRAMES;
        bool is_hot = page < manifest->outline.pages && bitmap_test(manifest->hot, page);

        if (!bitmap_test(manifest->present, page)) {
            memset(data, 0, size);
            continue;
        }
        if (line->kept[at] != frame + 1) {
            line->kept[at] = 0;
            if (reader_read(self.reader, frame, request->kind == STORE_DEMAND || is_hot,
                            line->pages[at], err))
                return err->code;
            line->kept[at] = frame + 1;
        }
        memcpy(data, line->pages[at] + manifest->slots[page] % FRAME_PAGES * size, size);
    }
    return 0;
}

static void *serve_line(void *opaque)
{
    const struct store_outline *outline = &self.manifest.outline;
    uint8_t *data = reserve_memory(STORE_MAX_DATA_BYTES);
    struct line *line = opaque;
    struct store_message request;
    struct vmm_error error;

    patience = (struct patience){.total_ms = UINT64_MAX, .tell = tell_lines};
    while (data && !store_receive(line->fd, &request, NULL, &error) &&
           range_within(request.first, request.count, outline->all_pages) &&
           request.count <= STORE_MAX_DATA_BYTES / outline->page_bytes) {
        if (request.kind == STORE_DEMAND && request.first + request.count <= outline->pages)
            bitmap_set(self.record, request.first, request.count);
        set_busy(line, true);

        int ret = gather(line, &request, data, &error);

        set_busy(line, false);
        if (ret)
            store_send_text(line->fd, STORE_FAILED, ret, error.message);
        else
            store_send(line->fd,
                       (struct store_message){STORE_PAGES, request.first, request.count,
                                              request.count * outline->page_bytes},
                       data);
    }
    shutdown(line->fd, SHUT_RDWR);
    return NULL;
}

static void add_line(int fd)
{
    struct line *line = self.line_count < MAX_LINES ? calloc(1, sizeof(*line)) : NULL;
    pthread_t thread;

    if (!line) {
        close(fd);
        return;
    }
    line->fd = fd;
    pthread_mutex_lock(&self.lock);
    self.lines[self.line_count++] = line;
    pthread_mutex_unlock(&self.lock);
    if (pthread_create(&thread, NULL, serve_line, line))
        shutdown(fd, SHUT_RDWR);
    else
        pthread_detach(thread);
}

static const char *record_name(char name[OBJECT_NAME_BYTES])
{
    return object_name("records", (const struct id *)self.manifest.outline.origin, name);
}

static void store_record(void)
{
    uint64_t pages = self.manifest.outline.pages, count = bitmap_count(self.record, 0, pages);
    struct codec codec = codec_growing_writer();
    char name[OBJECT_NAME_BYTES];

    if ((count - self.recorded_pages) * TOLERANCE <= count || count > pages / RECORD_SHARE)
        return;
    self.recorded_pages = count;
    bitmap_code(&codec, self.record, pages);
    if (!codec.failure)
        store_put(self.store, record_name(name), (struct bytes){codec.data, codec.position}, NULL,
                  NULL, NULL);
    free(codec.data);
}

struct opening {
    struct id id;
    struct bytes record;
};

/* The three go side by side. A store that may only be read can have no pin. */
static int open_part(void *opaque, size_t part, struct vmm_error *err)
{
    struct opening *opening = opaque;
    char name[OBJECT_NAME_BYTES];
    struct head head;

    if (part == 1)
        return store_get_manifest(self.store, &opening->id, &self.manifest, err);
    if (part == 2) {
        if (store_get(self.store, object_name("records", &opening->id, name), MAX_MANIFEST_BYTES,
                      &opening->record, NULL, NULL))
            opening->record.length = 0;
        return 0;
    }

    int ret = pin_place(&self.pin, self.store, false, &opening->id, err);

    /* If the name still leads there, no collection can have missed both. */
    if ((ret && ret != -EACCES && ret != -EROFS) ||
        (ret = head_read(self.store, self.store->name, &head, NULL, err)))
        return ret;
    return id_is_same(&head.manifest, &opening->id) ? 0
                                                    : error_set(err, ESTALE, "it keeps changing");
}

static int open_snapshot(struct vmm_error *err)
{
    struct store *store = self.store;
    struct opening opening = {0};
    struct head head;
    int ret = -ESTALE;

    for (int tries = 0; ret == -ESTALE && tries < 10; tries++) {
        pin_remove(&self.pin);
        manifest_free(&self.manifest);
        free(opening.record.data);
        opening.record = (struct bytes){0};
        if ((ret = head_read(store, store->name, &head, NULL, err)))
            break;
        opening.id = head.manifest;
        if (id_is_set(&head.manifest))
            ret = run_each(3, open_part, &opening, err);
        else if (!(ret = store_check(store, false, err)))
            ret = error_set(err, ENOENT, "the store has no snapshot '%s'; see 'vmm store list'",
                            store->name);
    }

    uint64_t pages = self.manifest.outline.pages;
    struct codec codec = codec_reader(opening.record.data, opening.record.length);

    if (!ret) {
        bitmap_code(&codec, self.manifest.hot, pages);
        if (!(self.record = bitmap_new(pages)))
            ret = error_no_memory(err);
    }
    free(opening.record.data);
    if (ret)
        return ret;
    bitmap_or(self.record, self.manifest.hot, pages);
    self.recorded_pages = bitmap_count(self.record, 0, pages);
    patience = (struct patience){.total_ms = UINT64_MAX, .tell = tell_lines};
    ret = reader_open(store, &self.manifest, store->prefetch ? self.manifest.hot : NULL,
                      &self.reader, err);
    patience = (struct patience){.total_ms = RECORD_STEP_MS};
    return ret;
}

static void describe(int link)
{
    const struct manifest *manifest = &self.manifest;
    const struct bytes blobs[STORE_BLOBS] = {
        manifest->shape,
        manifest->state,
        {(uint8_t *)manifest->hot, bitmap_words(manifest->outline.pages) * sizeof(uint64_t)},
        {(uint8_t *)manifest->present,
         bitmap_words(manifest->outline.all_pages) * sizeof(uint64_t)}};

    store_send(link, (struct store_message){STORE_BEGIN, .length = sizeof(manifest->outline)},
               &manifest->outline);
    for (unsigned i = 0; i < STORE_BLOBS; i++)
        store_send(link, (struct store_message){STORE_BLOB, i, 0, blobs[i].length}, blobs[i].data);
}

int serve_restore(struct store *store, int link)
{
    struct store_message message;
    struct vmm_error error;

    self.store = store;

    int ret = open_snapshot(&error);
    uint64_t recording_end_ns = deadline_after_ms(store->prefetch ? RECORD_MS : 0);

    if (ret)
        store_send_text(link, STORE_FAILED, ret, error.message);
    else
        describe(link);
    for (bool open = !ret; open;) {
        bool recording = monotonic_ns() < recording_end_ns;
        int line = -1;

        if (poll(&(struct pollfd){link, POLLIN, 0}, 1, recording ? RECORD_STEP_MS : -1))
            open = !store_receive(link, &message, &line, &error);
        if (line >= 0)
            add_line(line);
        else if (recording)
            store_record();
    }
    pin_remove(&self.pin);
    return ret;
}
