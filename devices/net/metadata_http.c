#include "devices/net/metadata_http.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/base/util.h"

#define TOKEN_PATH  "/latest/api/token"
#define MAX_TOKEN_S 21600
#define DIGITS      "0123456789"

struct exchange {
    const char *method, *version, *token, *lifetime, *lifetime_header;
    char *path;
    bool json, forwarded, closes;
    size_t body_bytes;

    FILE *body;
    char extra_header[96];
};

/* -1 unless it is all digits, and few. */
static long read_number(const char *text)
{
    size_t length = strspn(text, DIGITS);

    return length && length < 10 && !text[length] ? strtol(text, NULL, 10) : -1;
}

static char *trim(char *text)
{
    text += strspn(text, " \t");
    for (size_t length = strlen(text); length && strchr(" \t\r", text[length - 1]);)
        text[--length] = '\0';
    return text;
}

static bool is_metadata_header(const char *name, const char *rest)
{
    size_t skip = !strncasecmp(name, "x-aws-ec2-", 10) ? 10 : !strncasecmp(name, "x-", 2) ? 2 : 0;

    return skip && !strcasecmp(name + skip, rest);
}

static bool read_header(struct exchange *exchange, char *line)
{
    const char *name = strsep(&line, ":"), *value = line ? trim(line) : NULL;

    if (!value)
        return false;
    if (is_metadata_header(name, "metadata-token"))
        exchange->token = value;
    if (is_metadata_header(name, "metadata-token-ttl-seconds")) {
        exchange->lifetime_header = name;
        exchange->lifetime = value;
    }
    if (!strcasecmp(name, "accept"))
        exchange->json = !strcasecmp(value, "application/json");
    if (!strcasecmp(name, "content-length"))
        exchange->body_bytes = (size_t)read_number(value);
    exchange->forwarded |= !strcasecmp(name, "x-forwarded-for");
    exchange->closes |= !strcasecmp(name, "connection") && !strcasecmp(value, "close");
    return strcasecmp(name, "transfer-encoding") != 0;
}

static bool read_head(struct exchange *exchange, char *head)
{
    char *line = trim(strsep(&head, "\n"));

    exchange->method = strsep(&line, " ");
    exchange->path = strsep(&line, " ");
    if (!line || (strcmp(line, "HTTP/1.1") != 0 && strcmp(line, "HTTP/1.0") != 0))
        return false;
    exchange->version = line;
    exchange->closes = !strcmp(line, "HTTP/1.0");
    if (!strncmp(exchange->path, "http://", strlen("http://")))
        exchange->path = strchrnul(exchange->path + strlen("http://"), '/');
    while (head)
        if (!read_header(exchange, strsep(&head, "\n")))
            return false;
    return *exchange->path == '/' && exchange->body_bytes <= METADATA_REQUEST_BYTES;
}

static const char *refuse(struct exchange *exchange, const char *status, const char *why)
{
    exchange->json = false;
    fputs(why, exchange->body);
    return status;
}

/* One step of a JSON pointer, in which ~1 is a slash and ~0 a tilde. */
static const json_t *descend(const json_t *value, char *key)
{
    char *out = key;

    if (json_is_array(value))
        return json_array_get(value, (size_t)read_number(key));
    for (const char *in = key; *in; in++)
        *out++ = *in == '~' && (in[1] == '0' || in[1] == '1') ? "~/"[*++in - '0'] : *in;
    *out = '\0';
    return json_object_get(value, key);
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static const char *list_keys(struct exchange *exchange, const json_t *object)
{
    size_t count = 0;
    const char **keys = calloc(json_object_size(object) + 1, sizeof(*keys)), *key;
    json_t *value;

    if (!keys)
        return refuse(exchange, "500 Internal Server Error", "The host is out of memory.");
    json_object_foreach ((json_t *)object, key, value)
        keys[count++] = key;
    qsort(keys, count, sizeof(*keys), compare_keys);
    for (size_t i = 0; i < count; i++)
        fprintf(exchange->body, "%s%s%s", i ? "\n" : "", keys[i],
                json_is_object(json_object_get(object, keys[i])) ? "/" : "");
    free(keys);
    return "200 OK";
}

static bool is_valid(const struct metadata_site *site, const char *token)
{
    for (size_t i = 0; site->tokens && i < METADATA_TOKENS; i++)
        if (!strcmp(site->tokens[i].text, token))
            return monotonic_ns() < site->tokens[i].expiry_ns;
    return false;
}

static const char *get(const struct metadata_site *site, struct exchange *exchange)
{
    const json_t *value = *site->document;

    if (site->spec->needs_token && !(exchange->token && is_valid(site, exchange->token)))
        return refuse(exchange, "401 Unauthorized",
                      "Send a current token from " TOKEN_PATH " in X-metadata-token.");
    for (char *key; value && (key = strsep(&exchange->path, "/"));)
        value = *key ? descend(value, key) : value;
    if (!value)
        return refuse(exchange, "404 Not Found", "Resource not found.");
    exchange->json &= !site->spec->only_text;
    if (exchange->json)
        json_dumpf(value, exchange->body,
                   JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    else if (json_is_string(value))
        fputs(json_string_value(value), exchange->body);
    else if (json_is_object(value))
        return list_keys(exchange, value);
    else
        return refuse(exchange, "501 Not Implemented",
                      "Only strings and objects can be given as text.");
    return "200 OK";
}

/* It takes the place of the one that expires first. */
static const char *make_token(struct metadata_site *site, long seconds)
{
    struct metadata_token *token;
    uint64_t bits[2];

    if (!site->tokens)
        site->tokens = calloc(METADATA_TOKENS, sizeof(*site->tokens));
    if (!site->tokens || random_bytes(bits, sizeof(bits)))
        return NULL;
    token = site->tokens;
    for (size_t i = 1; i < METADATA_TOKENS; i++)
        if (site->tokens[i].expiry_ns < token->expiry_ns)
            token = &site->tokens[i];
    snprintf(token->text, sizeof(token->text), "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    token->expiry_ns = monotonic_ns() + (uint64_t)seconds * NS_PER_SEC;
    return token->text;
}

static void squeeze_slashes(char *path)
{
    char *out = path;

    for (; *path; path++)
        if (*path != '/' || path[1] != '/')
            *out++ = *path;
    *out = '\0';
}

static const char *put(struct metadata_site *site, struct exchange *exchange)
{
    long seconds = exchange->lifetime ? read_number(exchange->lifetime) : -1;
    const char *token;

    squeeze_slashes(exchange->path);
    if (exchange->forwarded)
        return refuse(exchange, "400 Bad Request", "X-Forwarded-For is not allowed.");
    if (strcmp(exchange->path, TOKEN_PATH) != 0)
        return refuse(exchange, "404 Not Found", "Resource not found.");
    if (seconds < 1 || seconds > MAX_TOKEN_S)
        return refuse(exchange, "400 Bad Request",
                      "X-metadata-token-ttl-seconds must be from 1 to 21600.");
    token = make_token(site, seconds);
    if (!token)
        return refuse(exchange, "500 Internal Server Error", "The host cannot make a token.");
    snprintf(exchange->extra_header, sizeof(exchange->extra_header), "%s: %ld\r\n",
             exchange->lifetime_header, seconds);
    exchange->json = false;
    fputs(token, exchange->body);
    return "200 OK";
}

static const char *respond(struct metadata_site *site, struct exchange *exchange, bool valid)
{
    exchange->closes |= !valid;
    if (!valid)
        return refuse(exchange, "400 Bad Request", "The request is malformed or too long.");
    if (!strcmp(exchange->method, "GET"))
        return get(site, exchange);
    if (!strcmp(exchange->method, "PUT"))
        return put(site, exchange);
    snprintf(exchange->extra_header, sizeof(exchange->extra_header), "Allow: GET, PUT\r\n");
    /* After HEAD, a client would take the body for the next answer. */
    exchange->closes = true;
    return refuse(exchange, "405 Method Not Allowed", "Only GET and PUT are allowed.");
}

ssize_t metadata_answer(struct metadata_site *site, const char *input, size_t length,
                        struct metadata_reply *reply)
{
    const char *end = memmem(input, length, "\r\n\r\n", 4);
    size_t head_bytes = end ? (size_t)(end - input) : 0, body_bytes = 0, used;
    struct exchange exchange = {.version = "HTTP/1.1"};
    char head[METADATA_REQUEST_BYTES], *body = NULL;
    bool valid;

    memcpy(head, input, head_bytes);
    head[head_bytes] = '\0';
    valid = end && !memchr(input, '\0', head_bytes) && read_head(&exchange, head);
    used = head_bytes + 4 + exchange.body_bytes;
    if ((!end || (valid && used > length)) && length < METADATA_REQUEST_BYTES)
        return 0;
    valid = valid && used <= length;
    exchange.body = open_memstream(&body, &body_bytes);
    if (!exchange.body)
        return -1;

    const char *status = respond(site, &exchange, valid);
    int written =
        fclose(exchange.body)
            ? -1
            : asprintf(
                  &reply->text,
                  "%s %s\r\nConnection: %s\r\n%sContent-Type: %s\r\nContent-Length: %zu\r\n\r\n%s",
                  exchange.version, status, exchange.closes ? "close" : "keep-alive",
                  exchange.extra_header, exchange.json ? "application/json" : "text/plain",
                  body_bytes, body);

    free(body);
    *reply = (struct metadata_reply){written < 0 ? NULL : reply->text,
                                     written < 0 ? 0 : (size_t)written, exchange.closes};
    return written < 0 ? -1 : (ssize_t)(valid ? used : length);
}
