/* A bucket in S3, by its REST API. Each thread keeps a connection of its own. */
#include <curl/curl.h>
#include <expat.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/host.h"
#include "vmm/base/util.h"
#include "vmm/store/bucket.h"
#include "vmm/store/seal.h"

#define DEFAULT_PATIENCE_MS 60000
#define FIRST_BACKOFF_MS    20
#define LAST_BACKOFF_MS     5000
#define TELL_AFTER_MS       1000
#define SILENCE_S           10L
#define BUFFER_BYTES        (512L * 1024)
#define MAX_PAGE_BYTES      (8 * MIB) /* of a listing */
#define MAX_COMPLAINT_BYTES 65536
#define MAX_LISTED          (16 * MIB)
#define MAX_FIELD_BYTES     2048
#define OLDEST_CURL         0x075600 /* 7.86, which signs a digest that it is given */

/* Answers of status 400 that S3's guide says to try again, or that a flipped bit causes. */
#define PASSING_CODES "RequestTimeout BadDigest XAmzContentSHA256Mismatch IncompleteBody"

static struct {
    struct bucket bucket;
    char *name, *url, *prefix, *provider;
    pthread_key_t handle;
} s3;

struct request {
    const char *method;
    char *url;
    struct bytes body;
    struct portion portion;
    const struct tag *expected;

    size_t sent, room;
    struct bytes answer;
    struct tag tag;
    long status;
    CURL *handle;
};

static const char *variable(const char *name, const char *other)
{
    const char *value = getenv(name);

    value = (value && *value) || !other ? value : getenv(other);
    return value && *value ? value : NULL;
}

/* ---- XML ---- */

struct document {
    struct listing *listing; /* or NULL */
    char text[MAX_FIELD_BYTES], key[MAX_FIELD_BYTES], token[MAX_FIELD_BYTES];
    char code[64], message[256];
    size_t length;
    uint64_t bytes;
    time_t modified;
    int truncated; /* -1 until it says */
    bool failed;
};

static void begin_element(void *opaque, const char *name, const char **attributes)
{
    (void)name, (void)attributes;
    ((struct document *)opaque)->length = 0;
}

static void take_text(void *opaque, const char *text, int length)
{
    struct document *document = opaque;
    size_t taken = min_u64((size_t)length, MAX_FIELD_BYTES - 1 - document->length);

    memcpy(document->text + document->length, text, taken);
    document->length += taken;
}

static void end_element(void *opaque, const char *name)
{
    struct document *document = opaque;
    char *text = document->text;
    struct tm parts = {0};

    text[document->length] = '\0';
    if (!strcmp(name, "Key")) {
        memcpy(document->key, text, MAX_FIELD_BYTES);
    } else if (!strcmp(name, "NextContinuationToken")) {
        memcpy(document->token, text, MAX_FIELD_BYTES);
    } else if (!strcmp(name, "Code")) {
        snprintf(document->code, sizeof(document->code), "%.63s", text);
    } else if (!strcmp(name, "Message")) {
        snprintf(document->message, sizeof(document->message), "%.255s", text);
    } else if (!strcmp(name, "IsTruncated")) {
        document->truncated = !strcmp(text, "true") ? 1 : !strcmp(text, "false") ? 0 : -1;
    } else if (!strcmp(name, "Size")) {
        document->bytes = strtoull(text, NULL, 10);
    } else if (!strcmp(name, "LastModified")) {
        document->failed |= !strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
        document->modified = timegm(&parts);
    } else if (!strcmp(name, "Contents") && document->listing) {
        document->failed |= strncmp(document->key, s3.prefix, strlen(s3.prefix)) != 0 ||
                            !listing_add(document->listing, document->key + strlen(s3.prefix),
                                         document->bytes, document->modified);
    }
}

static bool parse(struct bytes xml, struct document *document)
{
    XML_Parser parser = XML_ParserCreate(NULL);

    if (!parser)
        return false;
    document->truncated = -1;
    XML_SetUserData(parser, document);
    XML_SetElementHandler(parser, begin_element, end_element);
    XML_SetCharacterDataHandler(parser, take_text);

    bool whole = XML_Parse(parser, (const char *)xml.data, (int)xml.length, true) == XML_STATUS_OK;

    XML_ParserFree(parser);
    return whole && !document->failed;
}

/* ---- One request ---- */

static size_t give_body(char *data, size_t size, size_t count, void *opaque)
{
    struct request *request = opaque;
    size_t length = min_u64(size * count, request->body.length - request->sent);

    memcpy(data, request->body.data + request->sent, length);
    request->sent += length;
    return length;
}

static size_t take_body(const char *data, size_t size, size_t count, void *opaque)
{
    struct request *request = opaque;
    size_t length = request->answer.length + size * count;

    if (length > max_u64(request->portion.most_bytes, MAX_COMPLAINT_BYTES))
        return 0;
    if (length > request->room) {
        size_t room = max_u64(2 * length, request->portion.range ? request->portion.most_bytes : 1);
        uint8_t *larger = realloc(request->answer.data, room);

        if (!larger)
            return 0;
        request->answer.data = larger;
        request->room = room;
    }
    memcpy(request->answer.data + request->answer.length, data, size * count);
    request->answer.length = length;
    return size * count;
}

static size_t take_header(const char *line, size_t size, size_t count, void *opaque)
{
    static const char key[] = "etag: ";
    struct tag *tag = &((struct request *)opaque)->tag;
    size_t length = size * count;

    if (length > strlen(key) && !strncasecmp(line, key, strlen(key))) {
        snprintf(tag->text, sizeof(tag->text), "%.*s", (int)(length - strlen(key)),
                 line + strlen(key));
        tag->text[strcspn(tag->text, "\r\n")] = '\0';
    }
    return length;
}

static bool add_header(struct curl_slist **headers, const char *name, const char *value)
{
    char *line;

    if (!value)
        return true;
    if (asprintf(&line, "%s: %s", name, value) < 0)
        return false;

    struct curl_slist *longer = curl_slist_append(*headers, line);

    free(line);
    *headers = longer ? longer : *headers;
    return longer;
}

/* The digest is signed, so the server refuses a body that has changed on its way. */
static bool make_headers(const struct request *request, struct curl_slist **headers)
{
    const struct portion *portion = &request->portion;
    const struct tag *expected = request->expected;
    char hex[2 * DIGEST_BYTES + 1], range[64];
    uint8_t digest[DIGEST_BYTES];

    digest_of(request->body.data, request->body.length, digest);
    snprintf(range, sizeof(range), "bytes=%" PRIu64 "-%" PRIu64, portion->offset,
             portion->offset + portion->most_bytes - 1);
    return add_header(headers, "x-amz-content-sha256", hex_of(digest, sizeof(digest), hex)) &&
           add_header(headers, "x-amz-security-token", variable("AWS_SESSION_TOKEN", NULL)) &&
           add_header(headers, "Range", portion->range ? range : NULL) &&
           add_header(headers, "If-Match", expected && *expected->text ? expected->text : NULL) &&
           add_header(headers, "If-None-Match", expected && !*expected->text ? "*" : NULL);
}

static void set_up(struct request *request, struct curl_slist *headers)
{
    const char *bundle = variable("AWS_CA_BUNDLE", NULL), *id = variable("AWS_ACCESS_KEY_ID", NULL);
    CURL *handle = request->handle;

    curl_easy_reset(handle);
    curl_easy_setopt(handle, CURLOPT_URL, request->url);
    curl_easy_setopt(handle, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, SILENCE_S);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, SILENCE_S);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, (long)patience.request_ms);
    curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, BUFFER_BYTES);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, request);
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, request);
    if (bundle)
        curl_easy_setopt(handle, CURLOPT_CAINFO, bundle);
    if (id) {
        curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, s3.provider);
        curl_easy_setopt(handle, CURLOPT_USERNAME, id);
        curl_easy_setopt(handle, CURLOPT_PASSWORD, variable("AWS_SECRET_ACCESS_KEY", NULL));
    }
    if (strcmp(request->method, "PUT") != 0) {
        curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, request->method);
        return;
    }
    curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(handle, CURLOPT_EXPECT_100_TIMEOUT_MS, 1L);
    curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, BUFFER_BYTES);
    curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->body.length);
    curl_easy_setopt(handle, CURLOPT_READFUNCTION, give_body);
    curl_easy_setopt(handle, CURLOPT_READDATA, request);
}

/* -EAGAIN is worth another try. */
static int judge(const struct request *request, struct vmm_error *err)
{
    const struct portion *portion = &request->portion;
    struct document complaint = {0};
    long status = request->status;

    if (status / 100 == 2)
        return (portion->range && request->answer.length != portion->most_bytes) ||
                       (portion->most_bytes && request->answer.length > portion->most_bytes)
                   ? error_set(err, EBADMSG, "%s is damaged: it has the wrong length", request->url)
                   : 0;
    parse(request->answer, &complaint);

    int code = EREMOTEIO;

    if (status >= 500 || status == 408 || status == 429 ||
        (*complaint.code && strstr(PASSING_CODES, complaint.code)))
        code = status == 501 ? ENOTSUP : EAGAIN;
    else if (!strcmp(complaint.code, "NoSuchBucket"))
        return error_set(err, ENXIO, "there is no bucket %s; make it first", s3.name);
    else if (request->expected && (status == 412 || status == 409 || status == 404))
        code = ESTALE;
    else if (status == 404)
        code = ENOENT;
    else if (status == 416)
        code = EBADMSG;
    else if (status == 403 || status == 401)
        code = EACCES;
    return error_set(
        err, code, "%s answers %ld %s: %s%s", s3.url, status, complaint.code, complaint.message,
        code == EACCES  ? "; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the clock"
        : status == 301 ? "; check AWS_REGION"
                        : "");
}

static int attempt(struct request *request, struct curl_slist *headers, struct vmm_error *err)
{
    char *own = NULL;

    request->sent = request->answer.length = 0;
    set_up(request, headers);

    CURLcode code = curl_easy_perform(request->handle);

    if (code)
        return error_set(err,
                         code == CURLE_WRITE_ERROR ? EBADMSG
                         : code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_URL_MALFORMAT ||
                                 code == CURLE_SSL_CACERT_BADFILE
                             ? EINVAL
                             : EAGAIN,
                         "cannot reach %s: %s", s3.url,
                         code == CURLE_WRITE_ERROR ? "its answer is too long"
                                                   : curl_easy_strerror(code));
    if (!s3.bucket.own_address && !curl_easy_getinfo(request->handle, CURLINFO_LOCAL_IP, &own) &&
        own)
        s3.bucket.own_address = strdup(own);
    curl_easy_getinfo(request->handle, CURLINFO_RESPONSE_CODE, &request->status);
    return judge(request, err);
}

/* Backs off by a random share of a doubling time. It frees the URL. */
static int perform(struct request *request, struct vmm_error *err)
{
    uint64_t start_ns = monotonic_ns(), backoff_ms = FIRST_BACKOFF_MS;
    struct curl_slist *headers = NULL;
    struct vmm_error error;
    int ret;

    if (!(request->handle = pthread_getspecific(s3.handle)))
        pthread_setspecific(s3.handle, request->handle = curl_easy_init());
    ret = request->handle && request->url && make_headers(request, &headers)
              ? attempt(request, headers, &error)
              : error_no_memory(&error);
    while (ret == -EAGAIN) {
        uint64_t spent_ms = (monotonic_ns() - start_ns) / NS_PER_MS;

        if (spent_ms >= (patience.total_ms ? patience.total_ms : DEFAULT_PATIENCE_MS))
            break;
        if (patience.tell && spent_ms >= TELL_AFTER_MS)
            patience.tell(patience.opaque, error.message);
        usleep((useconds_t)(host_nonce() % (backoff_ms * 1000)));
        backoff_ms = min_u64(2 * backoff_ms, LAST_BACKOFF_MS);
        ret = attempt(request, headers, &error);
    }
    curl_slist_free_all(headers);
    free(request->url);
    return ret ? error_copy(err, &error) : 0;
}

/* ---- The bucket ---- */

static char *url_of(const char *name)
{
    char *key = NULL, *url = NULL;
    char *escaped =
        asprintf(&key, "%s%s", s3.prefix, name) < 0 ? NULL : curl_easy_escape(NULL, key, 0);

    for (char *slash = escaped; slash && (slash = strstr(slash, "%2F"));) {
        *slash++ = '/';
        memmove(slash, slash + 2, strlen(slash + 2) + 1);
    }
    if (escaped && asprintf(&url, "%s/%s", s3.url, escaped) < 0)
        url = NULL;
    curl_free(escaped);
    free(key);
    return url;
}

static int s3_get(struct bucket *bucket, const char *name, struct portion portion,
                  struct bytes *out, struct tag *tag, struct vmm_error *err)
{
    struct request request = {.method = "GET", .url = url_of(name), .portion = portion};
    int ret = perform(&request, err);

    (void)bucket;
    *out = request.answer;
    if (!ret && tag && !*(*tag = request.tag).text)
        return error_set(err, ENOTSUP, "%s gives its objects no ETag", s3.url);
    return ret;
}

static int s3_put(struct bucket *bucket, const char *name, struct bytes bytes,
                  const struct tag *expected, struct vmm_error *err)
{
    struct request request = {
        .method = "PUT", .url = url_of(name), .body = bytes, .expected = expected};
    int ret = perform(&request, err);

    (void)bucket;
    free(request.answer.data);
    return ret;
}

static int s3_remove(struct bucket *bucket, const char *name, struct vmm_error *err)
{
    struct request request = {.method = "DELETE", .url = url_of(name)};
    int ret = perform(&request, err);

    (void)bucket;
    free(request.answer.data);
    return ret == -ENOENT ? 0 : ret;
}

/* The arguments must be in order, since libcurl signs them as they are. */
static int list_page(const char *folder, struct document *page, struct vmm_error *err)
{
    struct request request = {.method = "GET", .portion.most_bytes = MAX_PAGE_BYTES};
    char *prefix = curl_easy_escape(NULL, s3.prefix, 0),
         *token = curl_easy_escape(NULL, page->token, 0);

    if (!prefix || !token ||
        asprintf(&request.url, "%s/?%s%s%slist-type=2&prefix=%s%s%%2F", s3.url,
                 *token ? "continuation-token=" : "", token, *token ? "&" : "", prefix, folder) < 0)
        request.url = NULL;
    curl_free(prefix);
    curl_free(token);
    *page->token = '\0';

    int ret = perform(&request, err);

    if (!ret &&
        (!parse(request.answer, page) || page->truncated < 0 || (page->truncated && !*page->token)))
        ret = error_set(err, EBADMSG, "%s gives a listing that makes no sense", s3.url);
    free(request.answer.data);
    return ret;
}

static int s3_list(struct bucket *bucket, const char *folder, struct listing *listing,
                   struct vmm_error *err)
{
    struct document page = {.listing = listing, .truncated = true};
    int ret = 0;

    (void)bucket;
    for (uint64_t pages = 0; !ret && page.truncated; pages++)
        ret = pages > MAX_LISTED / 1000 + listing->count || listing->count > MAX_LISTED
                  ? error_set(err, E2BIG, "%s gives a listing with no end", s3.url)
                  : list_page(folder, &page, err);
    return ret;
}

static void close_handle(void *handle)
{
    curl_easy_cleanup(handle);
}

int bucket_open_s3(const char *path, struct bucket **bucket, struct vmm_error *err)
{
    const char *endpoint = variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL");
    const char *region = variable("AWS_REGION", "AWS_DEFAULT_REGION");
    size_t length =
        strspn(path, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");
    const char *prefix = path + length + strspn(path + length, "/");
    int end = endpoint ? (int)strlen(endpoint) : 0, made;

    if (!length || (path[length] && path[length] != '/'))
        return error_set(err, EINVAL, "write s3://BUCKET/PREFIX");
    if (endpoint && strncmp(endpoint, "http://", 7) != 0 && strncmp(endpoint, "https://", 8) != 0)
        return error_set(err, EINVAL, "AWS_ENDPOINT_URL must begin with https:// or http://");
    if (!variable("AWS_ACCESS_KEY_ID", NULL) != !variable("AWS_SECRET_ACCESS_KEY", NULL))
        return error_set(err, EINVAL, "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    if (curl_global_init(CURL_GLOBAL_DEFAULT) ||
        curl_version_info(CURLVERSION_NOW)->version_num < OLDEST_CURL)
        return error_set(err, ENOTSUP, "S3 needs libcurl 7.86 or later");
    while (end && endpoint[end - 1] == '/')
        end--;
    region = region ? region : "us-east-1";
    s3.name = strndup(path, length);
    /* A dot in a name would not fit AWS's certificate. */
    if (endpoint)
        made = asprintf(&s3.url, "%.*s/%s", end, endpoint, s3.name);
    else if (memchr(path, '.', length))
        made = asprintf(&s3.url, "https://s3.%s.amazonaws.com/%s", region, s3.name);
    else
        made = asprintf(&s3.url, "https://%s.s3.%s.amazonaws.com", s3.name, region);
    if (made < 0 || asprintf(&s3.prefix, "%s%s", prefix, *prefix ? "/" : "") < 0 ||
        asprintf(&s3.provider, "aws:amz:%s:s3", region) < 0 ||
        pthread_key_create(&s3.handle, close_handle))
        return error_no_memory(err);
    s3.bucket = (struct bucket){s3_get, s3_put, s3_remove, s3_list, true, NULL};
    *bucket = &s3.bucket;
    return 0;
}
